"""`python -m moe_layer` says what runs here; `python -m moe_layer plan` estimates a deployment."""

import argparse
import platform
import warnings
from importlib import metadata
from pathlib import Path
from typing import get_args

import torch

from . import __version__, checks
from .config import MoEConfig, options_of
from .engine import cost, forecast
from .engine.cost import cost_inputs
from .kernels import Activation, Precision, backends

_GROUP_SIZES = (8, 16, 32, 64, 128, 256)
_EXPERTS = 256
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


def read_routing(path: Path) -> torch.Tensor:
    """[layers, tokens, top_k]"""
    import numpy

    try:
        ids = numpy.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise ValueError(f"--routing: {path} is no .npy file that can be read: {error}") from error
    if not isinstance(ids, numpy.ndarray) or ids.dtype.kind not in "iu" or ids.ndim < 2:
        raise ValueError(f"--routing: {path} must hold one array of integers, of two axes or more")
    if not ids.size or ids.min() < -1 or ids.max() < 0:
        raise ValueError(f"--routing: {path} must hold expert ids, or -1 for some unused slots")
    layers = len(ids) if ids.ndim > 2 else 1
    return torch.from_numpy(ids.astype("int64")).reshape(layers, -1, ids.shape[-1])


def plan(args: argparse.Namespace) -> None:
    routing = None if args.routing is None else read_routing(args.routing)
    num_experts, top_k = args.num_experts, args.top_k
    if routing is not None:
        needed, top_k = int(routing.max()) + 1, routing.shape[2]
        num_experts = needed if num_experts is None else num_experts
        checks.integer("--num-experts, for this routing,", num_experts, lowest=needed)
    config = MoEConfig(
        args.hidden_size,
        args.expert_size,
        _EXPERTS if num_experts is None else num_experts,
        top_k,
        precision=args.precision,
        batch_invariant=args.batch_invariant,
        borrow_experts=args.borrow_experts,
        ranks_per_node=args.ranks_per_node,
    )
    checks.number("--skew", args.skew, zero_allowed=True)
    if args.node_link_gbps is not None:
        checks.number("--node-link-gbps", args.node_link_gbps)
        if args.ranks_per_node is None:
            raise ValueError("--node-link-gbps needs --ranks-per-node")
    checks.integer("--tokens", args.tokens)
    checks.number("--link-gbps", args.link_gbps)
    for ranks in args.ranks or ():
        checks.integer("--ranks", ranks)
        checks.divisible(config.num_experts, ranks)
    group_sizes = args.ranks or [ranks for ranks in _GROUP_SIZES if config.num_experts % ranks == 0]
    if not group_sizes:
        raise ValueError(f"none of {_GROUP_SIZES} divides num_experts; give --ranks")
    for ranks in group_sizes:
        options_of(config).node_size(ranks)
    if routing is None and not (args.skew or config.borrow_experts or config.ranks_per_node):
        print_strategies(args, config, group_sizes)
    else:
        print_large_groups(args, config, group_sizes, routing)


def sizes_of(args: argparse.Namespace, config: MoEConfig, ranks: int) -> cost.CostInputs:
    return cost_inputs(
        config.hidden_size,
        config.expert_size,
        Activation.named(config.activation).projections,
        config.num_experts // ranks,
        config.top_k,
        getattr(torch, args.dtype),
        config.precision,
        config.batch_invariant,
        cost.machine_for(args.device).is_gpu,
    )


def print_large_groups(
    args: argparse.Namespace,
    config: MoEConfig,
    group_sizes: list[int],
    routing: torch.Tensor | None,
) -> None:
    source = f"skew {args.skew:g}" if routing is None else f"the routing of {args.routing}"
    if routing is None:
        routing = forecast.skewed_routing(config.num_experts, config.top_k, args.skew)
    links, node_gbps = f"{args.link_gbps:g} Gb/s", args.link_gbps
    if config.ranks_per_node:
        node_gbps = args.node_link_gbps or cost.NODE_LINK_FACTOR * args.link_gbps
        links += f" between nodes of {config.ranks_per_node}, {node_gbps:g} Gb/s within one"
    print(f"Estimates per rank and step, as means over layers: {source}, {args.device}, {links}")
    print(f"{'':5}{'busiest / mean':>18}{'':7}{'rows between nodes':>20}{'step ms':^40}")
    columns = "plain", "lending", "two levels", "both"
    print(
        f"ranks{'plain':>9}{'lending':>9}{'loans':>7}{'flat':>8}{'two levels':>12}"
        + "".join(f"{name:>12}" for name in columns)
    )
    for ranks in group_sizes:
        node_size = options_of(config).node_size(ranks)
        network = cost.Network(args.link_gbps * 1e9 / 8, node_size, node_gbps * 1e9 / 8)
        deployment = forecast.Deployment(
            ranks,
            args.tokens,
            sizes_of(args, config, ranks),
            getattr(torch, args.dtype).itemsize,
            cost.machine_for(args.device),
            network,
            options_of(config),
        )
        row = forecast.over_layers(deployment, routing)
        print(
            f"{ranks:5}{row.busiest:9.2f}{row.busiest_with_loans:9.2f}{row.loans:7.1f}"
            f"{row.flat_crossings:8.2f}{row.relayed_crossings:12.2f}"
            + "".join(f"{seconds * 1e3:12.2f}" for seconds in row[-len(columns) :])
        )


def print_strategies(args: argparse.Namespace, config: MoEConfig, group_sizes: list[int]) -> None:
    machine, link = cost.machine_for(args.device), args.link_gbps * 1e9 / 8
    print(f"Estimates per rank and step: even routing, {args.device}, {args.link_gbps:g} Gb/s")
    print(f"{'':51}{'exposed ms':^36}")
    print(
        "ranks  wire MiB  kept MiB  transient MiB  compute ms"
        f"{'alltoall':>10}{'mc2':>8}{'fused':>8}{'auto':>8}  auto picks"
    )
    for ranks in group_sizes:
        sizes = sizes_of(args, config, ranks)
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
    add(
        "--num-experts", type=int, help=f"on all ranks together; None is {_EXPERTS}, or --routing's"
    )
    add("--top-k", type=int, default=8, help="experts per token")
    add("--ranks", type=int, nargs="+", help="group sizes, instead of 8 to 256")
    add("--link-gbps", type=float, default=400, help="gigabits per second, each way, per rank")
    add("--device", choices=list(cost.MACHINES), default="accelerator", help="of each rank")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="of tokens")
    add("--precision", choices=get_args(Precision), default="int8", help="of the experts")
    add("--batch-invariant", action="store_true", help="a row returns for each route")
    add("--borrow-experts", type=int, default=0, help="that a rank may borrow in one call")
    add("--ranks-per-node", type=int, help="--link-gbps is then the speed between nodes")
    add("--node-link-gbps", type=float, help="within a node; None is ten times --link-gbps")
    load = planner.add_mutually_exclusive_group().add_argument
    load("--skew", type=float, default=0, help="the n-th most popular expert has weight n ** -SKEW")
    load("--routing", type=Path, help="a .npy file of expert ids: [T, K], or [layers, ..., K]")
    args = parser.parse_args()
    try:
        plan(args) if args.command == "plan" else describe()
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
