"""The example's validation loss under the int8 precisions against float, from the same seeds."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

EXAMPLES = Path(__file__).parents[1] / "examples"
INT8_PRECISIONS = "int8", "int8_full"


class Run(NamedTuple):
    validation_loss: float
    losses: Tensor  # of each training step


def run_example(
    command: list[str | Path], metrics: Path, echo: bool = False, **environment: str
) -> Run:
    """`command` must write `metrics`."""
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    found = re.search(r"^validation loss: (\S+)", done.stdout, re.MULTILINE)
    if done.returncode or not found:
        sys.exit(f"the example failed:\n{done.stderr}")
    if echo:
        print(f"\n{done.stdout}", end="", flush=True)
    losses = [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]
    return Run(float(found[1]), torch.tensor(losses))


def draw_curves(axes: Any, title: str, losses: Mapping[str, Tensor]) -> None:
    """On two axes: each precision's [seeds, steps] losses, and their distance from float's."""
    steps = range(1, losses["float"].shape[1] + 1)
    for color, (precision, curves) in enumerate(losses.items()):
        axes[0].plot(steps, curves.mean(0), f"C{color}", label=precision, linewidth=1)
        change = 100 * (curves / losses["float"] - 1)
        axes[1].plot(steps, change.mean(0), f"C{color}", linewidth=1)
        axes[1].fill_between(steps, *change.aminmax(dim=0), color=f"C{color}", alpha=0.2, lw=0)
    axes[0].set(title=title, xlabel="step", ylabel="training loss")
    axes[1].set(title="Against float, on the same batches", xlabel="step", ylabel="%")
    axes[0].legend()


def train(precision: str, seed: int, steps: int, out: Path) -> Run:
    launcher = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    options = f"--precision {precision} --seed {seed} --steps {steps} --out".split()
    command = [sys.executable, "-m", *launcher.split(), str(EXAMPLES / "train.py"), *options]
    folder = out / f"{precision}-{seed}"
    return run_example([*command, folder], folder / "metrics.jsonl", OMP_NUM_THREADS="1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="the runs' folder")
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("--seeds must be at least 2")

    runs: dict[str, list[Run]] = {precision: [] for precision in ("float", *INT8_PRECISIONS)}
    print(f"{'seed':>4}" + "".join(f"{precision:>11}" for precision in runs), flush=True)
    for seed in range(args.seeds):
        for precision, each in runs.items():
            each.append(train(precision, seed, args.steps, args.out))
        row = "".join(f"{each[seed].validation_loss:11.4f}" for each in runs.values())
        print(f"{seed:4}{row}", flush=True)
    for precision in INT8_PRECISIONS:
        pairs = zip(runs[precision], runs["float"], strict=True)
        changes = [run.validation_loss / exact.validation_loss - 1 for run, exact in pairs]
        print(
            f"{precision} against float: mean {mean(changes):+.2%}, "
            f"standard error {stdev(changes) / args.seeds**0.5:.2%}, worst {max(changes):+.2%}"
        )

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    losses = {precision: torch.stack([run.losses for run in runs[precision]]) for precision in runs}
    draw_curves(figure.subplots(1, 2), f"The example, mean of {args.seeds} seeds", losses)
    figure.savefig(args.out / "curves.png", dpi=90)
    print(f"wrote {args.out / 'curves.png'}")


if __name__ == "__main__":
    main()
