"""`python -m moe_layer` says what runs here; `python -m moe_layer plan` estimates a deployment."""

import argparse
import platform
import warnings
from importlib import metadata
from typing import get_args

import torch

from . import __version__, checks
from .config import MoEConfig
from .engine import cost
from .engine.cost import cost_inputs
from .kernels import Activation, Precision, backends

_GROUP_SIZES = (8, 16, 32, 64, 128, 256)
_MIB = 1 << 20


def describe() -> None:
    print(f"moe_layer {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    try:
        print(f"mpi4py {metadata.version('mpi4py')}")
    except metadata.PackageNotFoundError:
        print("mpi4py is not installed; only mpiexec and srun need it")
    print("back end reference: available")
    if obstacle := backends.why_no_cpu_kernels():
        print(f"back end cpu: {obstacle}")
    else:
        from .kernels.cpu.kernels import instruction_sets

        print(f"back end cpu: available, with {', '.join(instruction_sets())}")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    for name in ("triton", "ascend"):
        obstacle = backends.why_not(name, accelerator or torch.device("cpu"))
        print(f"back end {name}: {obstacle or 'available'}")
    for device in filter(None, (torch.device("cpu"), accelerator)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            print(f'backend="auto" on {device.type}: {backends.describe_backend(device)}')
    print(f"threads: {torch.get_num_threads()}")
    print('strategy="auto" depends on the shape and the group: see `python -m moe_layer plan -h`')


def plan(args: argparse.Namespace) -> None:
    config = MoEConfig(
        args.hidden_size,
        args.expert_size,
        args.num_experts,
        args.top_k,
        precision=args.precision,
        batch_invariant=args.batch_invariant,
    )
    checks.integer("--tokens", args.tokens)
    checks.number("--link-gbps", args.link_gbps)
    for ranks in args.ranks or ():
        checks.integer("--ranks", ranks)
        checks.divisible(config.num_experts, ranks)
    group_sizes = args.ranks or [ranks for ranks in _GROUP_SIZES if config.num_experts % ranks == 0]
    if not group_sizes:
        raise ValueError(f"none of {_GROUP_SIZES} divides num_experts; give --ranks")
    machine, link = cost.machine_for(args.device), args.link_gbps * 1e9 / 8

    print(f"Estimates per rank and step: even routing, {args.device}, {args.link_gbps:g} Gb/s")
    print(f"{'':51}{'exposed ms':^36}")
    print(
        "ranks  wire MiB  kept MiB  transient MiB  compute ms"
        f"{'alltoall':>10}{'mc2':>8}{'fused':>8}{'auto':>8}  auto picks"
    )
    for ranks in group_sizes:
        sizes = cost_inputs(
            config.hidden_size,
            config.expert_size,
            Activation.named(config.activation).projections,
            config.num_experts // ranks,
            config.top_k,
            getattr(torch, args.dtype),
            config.precision,
            config.batch_invariant,
            machine.is_gpu,
        )
        traffic = cost.even_traffic(args.tokens, config.num_experts, config.top_k, ranks)
        chosen = [
            cost.choose(strategy, sizes, traffic, machine, config.workspace_bytes)
            for strategy in ("alltoall", "mc2", "fused", "auto")
        ]
        estimates = [cost.estimate(choice, sizes, traffic, machine, link) for choice, _ in chosen]
        kept = sizes.kept_per_route * traffic.routes + sizes.legs[0] * traffic.most_copies
        transient = min(cost.unbounded_bytes(sizes, traffic), config.workspace_bytes)
        choice, reason = chosen[-1]
        print(
            f"{ranks:5}{cost.wire_bytes(sizes, traffic) / _MIB:10.1f}{kept / _MIB:10.1f}"
            f"{transient / _MIB:15.1f}{estimates[0].compute * 1e3:12.2f}  "
            + "".join(f"{estimate.exposed * 1e3:8.2f}" for estimate in estimates)
            + f"  {choice}: {reason}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m moe_layer", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    planner = commands.add_parser(
        "plan",
        help="estimate wire bytes, memory and exposed time",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = planner.add_argument
    add("--tokens", type=int, default=8192, help="on each rank")
    add("--hidden-size", type=int, default=7168, help="width of a token")
    add("--expert-size", type=int, default=2048, help="width of an expert")
    add("--num-experts", type=int, default=256, help="on all ranks together")
    add("--top-k", type=int, default=8, help="experts per token")
    add("--ranks", type=int, nargs="+", help="group sizes, instead of 8 to 256")
    add("--link-gbps", type=float, default=400, help="gigabits per second, each way, per rank")
    add("--device", choices=list(cost.MACHINES), default="accelerator", help="of each rank")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="of tokens")
    add("--precision", choices=get_args(Precision), default="int8", help="of the experts")
    add("--batch-invariant", action="store_true", help="a row returns for each route")
    args = parser.parse_args()
    try:
        plan(args) if args.command == "plan" else describe()
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
