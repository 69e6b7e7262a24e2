"""The example's validation loss after a long run under the int8 precisions, against float's from
the same seed, and beside the gap between seeds."""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

EXAMPLES = Path(__file__).parents[1] / "examples"
INT8_PRECISIONS = "int8", "int8_full"
POINTS_PER_CURVE = 100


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
    """On two axes: each precision's [seeds, steps] losses, and their distance from float's. In a
    long run, a point is the mean of several steps."""
    total = losses["float"].shape[1]
    window = max(1, total // POINTS_PER_CURVE)
    steps = range(window, total + 1, window)
    losses = {name: curves.unfold(1, window, window).mean(2) for name, curves in losses.items()}
    for color, (precision, curves) in enumerate(losses.items()):
        axes[0].plot(steps, curves.mean(0), f"C{color}", label=precision, linewidth=1)
        change = 100 * (curves / losses["float"] - 1)
        axes[1].plot(steps, change.mean(0), f"C{color}", linewidth=1)
        axes[1].fill_between(steps, *change.aminmax(dim=0), color=f"C{color}", alpha=0.2, lw=0)
    axes[0].set(title=title, xlabel="step", ylabel="training loss")
    axes[1].set(title="Against float, on the same batches", xlabel="step", ylabel="%")
    axes[0].legend()


def write_standard_library(path: Path) -> None:
    """Shuffled, so that the last tenth, on which the example validates, is like the rest."""
    files = Path(sysconfig.get_path("stdlib")).rglob("*.py")
    sources = sorted(file for file in files if "site-packages" not in file.parts)
    random.Random(0).shuffle(sources)
    path.write_text("".join(file.read_text("utf-8", "ignore") for file in sources), "utf-8")


def train(precision: str, seed: int, steps: int, data: Path, out: Path) -> Run:
    folder = out / f"{precision}-{seed}"
    options = f"--precision {precision} --seed {seed} --steps {steps} --save-every {steps}".split()
    command: list[str | Path] = [sys.executable, EXAMPLES / "train.py", *options]
    command += ["--data", data, "--out", folder]
    return run_example(command, folder / "metrics.jsonl", OMP_NUM_THREADS="1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--data", type=Path, help="default: the source of Python's own library")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="the runs' folder")
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("--seeds must be at least 2")
    args.out.mkdir(parents=True, exist_ok=True)
    if args.data is None:
        write_standard_library(data := args.out / "library.txt")
    else:
        data = args.data
    print(f"{args.steps} steps on {data.stat().st_size / 1e6:.1f} MB", flush=True)

    with ThreadPoolExecutor(args.jobs) as pool:
        pending = {
            precision: [
                pool.submit(train, precision, seed, args.steps, data, args.out)
                for seed in range(args.seeds)
            ]
            for precision in ("float", *INT8_PRECISIONS)
        }
    runs = {precision: [run.result() for run in each] for precision, each in pending.items()}
    print("validation loss from each seed (and against float); the gap between seeds")
    for precision, each in runs.items():
        final = [run.validation_loss for run in each]
        cells = (
            f"{loss:.4f} ({loss / exact.validation_loss - 1:+.2%})"
            for loss, exact in zip(final, runs["float"], strict=True)
        )
        print(f"{precision:>9}", *cells, f"{max(final) / min(final) - 1:.2%}", sep="  ")

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    losses = {precision: torch.stack([run.losses for run in runs[precision]]) for precision in runs}
    draw_curves(figure.subplots(1, 2), f"The example, mean of {args.seeds} seeds", losses)
    figure.savefig(args.out / "curves.png", dpi=90)
    print(f"wrote {args.out / 'curves.png'}")


if __name__ == "__main__":
    main()
