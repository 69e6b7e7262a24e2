"""One core: the whole layer against the fastest of its peers."""

import argparse
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
from common import megatron_cpu
from matplotlib.figure import Figure

from moe_layer import comm
from moe_layer.kernels import select
from moe_layer.kernels.cpu.kernels import CpuKernels

from . import candidates, inference, phases
from .measure import FORWARD, STEP, check, conditions, interleave, median
from .workload import SHAPES, TRAINING_SHAPES, Shape, make_workload

# A rank of an expert-parallel run holds few experts, and gets many tokens for each.
_SHAPES = SHAPES | {"rank": Shape(2048, 1024, 512, 8, 4)}


class Speedups(NamedTuple):
    forward: float
    step: float


def compare(shape: Shape, rounds: int) -> dict[str, Speedups]:
    """Prints every candidate's row, and returns ours."""
    work = make_workload(shape)
    peers = {}
    for label, dtype in candidates.usable_peer_dtypes().items():
        peers[f"transformers {label}"] = candidates.transformers_block(work, dtype)
        for dispatcher in ("alltoall", "allgather"):
            layer = candidates.megatron_layer(work, dtype, dispatcher)
            peers[f"Megatron {dispatcher} {label}"] = layer
    ours = {
        f"{precision} {label}": candidates.ours(work, dtype, precision=precision)
        for precision in ("int8_full", "int8", "float")
        for label, dtype in candidates.DTYPES.items()
    }
    everyone, wanted = peers | ours, peers["transformers fp32"].results()
    errors = {n: check(n, c.results(), wanted, is_peer=n in peers) for n, c in everyone.items()}
    seconds = interleave({name: candidate.step for name, candidate in everyone.items()}, rounds)

    def speedup(name: str, part: int) -> float:
        return min(median(seconds[peer][:, part] / seconds[name][:, part]) for peer in peers)

    speedups = {name: Speedups(speedup(name, FORWARD), speedup(name, STEP)) for name in everyone}
    print(f"{'':26}{'forward ms':>11}{'step ms':>9}{'forward':>9}{'step':>7}{'error':>8}")
    for name, (forward, step) in speedups.items():
        times = [1e3 * median(seconds[name][:, part]) for part in (FORWARD, STEP)]
        print(
            f"{name if name in peers else f'moe_layer {name}':26}{times[0]:11.1f}{times[1]:9.1f}"
            f"{forward:8.2f}x{step:6.2f}x{errors[name]:8.2%}",
            flush=True,
        )
    if isinstance(kernels := select("auto", work.x.device, work.x.dtype), CpuKernels):
        phases.report(kernels, {n: c for n, c in ours.items() if "bf16" in n}, -(-rounds // 3))
    return {name: speedups[name] for name in ours}


def draw(path: Path, results: dict[str, dict[str, Speedups]]) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle(conditions(), fontsize="small")
    names = list(next(iter(results.values())))
    for part, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        for index, name in enumerate(names):
            places = [group + (index - 2.5) * 0.15 for group in range(len(results))]
            bars = axes.bar(places, [row[name][part] for row in results.values()], 0.15, label=name)
            axes.bar_label(bars, fmt="%.1f", fontsize="xx-small")
        axes.axhline(1, color="black", linestyle=":", label="fastest peer")
        axes.set_xticks(range(len(results)), results)
        axes.set(title=f"Speed-up in {('forward', 'a step')[part]}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=7)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(_SHAPES), default=list(_SHAPES))
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="the chart's folder")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    megatron_cpu.enable()
    comm.init(device="cpu")
    megatron_cpu.initialize()

    print(conditions())
    results = {}
    for name in args.shapes:
        print(f"\n{name}: {_SHAPES[name]}")
        results[name] = compare(_SHAPES[name], args.rounds)
    if set(TRAINING_SHAPES) <= set(results):
        print(f"\nGeometric mean of {', '.join(TRAINING_SHAPES)}:")
        results["mean of the\nfirst three"] = means = {}
        for name in results["fine"]:
            columns = zip(*(results[shape][name] for shape in TRAINING_SHAPES), strict=True)
            means[name] = mean = Speedups(*map(geometric_mean, columns))
            print(f"moe_layer {name:15} forward {mean.forward:.2f}x, step {mean.step:.2f}x")
    if "fine" in results:
        inference.report(args.rounds)
    draw(args.out / "speed.png", results)
    print(f"\nwrote {args.out / 'speed.png'}")


if __name__ == "__main__":
    main()
