"""One core: what a step loses under malloc's default settings, against the warm allocator."""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import torch

from moe_layer import comm

from . import candidates
from .measure import STEP, conditions, excess, interleave, keep_freed_memory, quiet
from .workload import SHAPES, TRAINING_SHAPES, make_workload


@cache
def _layer(shape: str, precision: str) -> candidates.Candidate:
    torch.set_num_threads(1)
    return candidates.ours(make_workload(SHAPES[shape]), torch.bfloat16, precision=precision)


def _step(shape: str, precision: str, keeps_gradients: bool) -> tuple[float, float]:
    layer = _layer(shape, precision)
    started = time.perf_counter()
    layer.forward(layer.x).backward(layer.dy)
    seconds = time.perf_counter() - started
    layer.module.zero_grad(set_to_none=not keeps_gradients)
    layer.x.grad = None
    return seconds, seconds


def _in(process: ProcessPoolExecutor, *arguments: object) -> tuple[float, float]:
    return process.submit(_step, *arguments).result()  # type: ignore[arg-type]


def compare(shape: str, precision: str, rounds: int) -> None:
    """Each allocator has a process of its own, and the two take turns."""
    spawn = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn) as default,
        ProcessPoolExecutor(1, spawn, keep_freed_memory) as warm,
    ):
        cells = []
        for keeps_gradients in (True, False):
            steps = {p: partial(_in, p, shape, precision, keeps_gradients) for p in (default, warm)}
            cold, baseline = (each[:, STEP] for each in interleave(steps, rounds).values())
            cells.append(f"{1e3 * quiet(baseline):8.0f} ms{excess(cold, baseline):>17}")
    print(f"{shape:8}{precision:10}{''.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=TRAINING_SHAPES)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    comm.init(device="cpu")
    print(conditions())
    print("The warm step, and what the default adds")
    print(f"{'':18}{'gradients kept':>28}{'gradients set to None':>28}")
    for shape in args.shapes:
        for precision in ("int8", "int8_full"):
            compare(shape, precision, args.rounds)


if __name__ == "__main__":
    main()
