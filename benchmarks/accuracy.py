"""The example's validation loss under int8 against float, from the same seeds."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import mean, stdev

EXAMPLES = Path(__file__).parents[1] / "examples"


def validation_loss(command: list[str | Path], echo: bool = False, **environment: str) -> float:
    """Of an example that `command` runs."""
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    found = re.search(r"^validation loss: (\S+)", done.stdout, re.MULTILINE)
    if done.returncode or not found:
        sys.exit(f"the example failed:\n{done.stderr}")
    if echo:
        print(f"\n{done.stdout}", end="", flush=True)
    return float(found[1])


def trained_loss(precision: str, seed: int, steps: int, out: Path) -> float:
    launcher = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    options = f"--precision {precision} --seed {seed} --steps {steps} --out".split()
    command = [sys.executable, "-m", *launcher.split(), str(EXAMPLES / "train.py"), *options]
    return validation_loss([*command, out / f"{precision}-{seed}"], OMP_NUM_THREADS="1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="the runs' folder")
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("--seeds must be at least 2")

    print(f"{'seed':>4}{'float':>9}{'int8':>9}{'change':>9}", flush=True)
    changes = []
    for seed in range(args.seeds):
        exact, int8 = (trained_loss(p, seed, args.steps, args.out) for p in ("float", "int8"))
        changes.append(int8 / exact - 1)
        print(f"{seed:4}{exact:9.4f}{int8:9.4f}{changes[-1]:+9.2%}", flush=True)
    print(f"mean {mean(changes):+.2%}, standard error {stdev(changes) / args.seeds**0.5:.2%}")


if __name__ == "__main__":
    main()
