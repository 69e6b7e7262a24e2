"""What a full-size step asks of a GPU: launches, bytes through memory and operations. Needs no GPU.

    python -m benchmarks.traffic [--shapes qwen3 ...] [--ranks 1 8] [--architecture sm_90]

The counts are those of `tracing`. A launch's roofline time is the longer of moving its bytes and of
doing its operations, at the card's published peaks. It is a lower bound, and no measurement.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import get_args

import torch

from moe_layer.kernels import Precision
from moe_layer.kernels.triton.cards import CARDS, Card

from .gpu import SHAPES
from .tracing import Launch, traced

_SMALL_BYTES = 20e6  # torch's operators that move less are listed together


def roofline_seconds(launch: Launch, card: Card) -> float:
    rate = card.int8_ops if launch.is_int8 else card.bf16_flops
    return max(launch.bytes / card.memory_bytes, launch.operations / rate)


def _line(title: str, launches: Sequence[Launch], card: Card) -> str:
    return (
        f"{title:52}{len(launches):9}{sum(each.bytes for each in launches) / 1e9:8.2f}"
        f"{sum(each.operations for each in launches) / 1e12:8.2f}"
        f"{sum(roofline_seconds(each, card) for each in launches) * 1e3:13.2f}"
    )


def _heading(title: str) -> str:
    return f"\n{title:52}{'launches':>9}{'GB':>8}{'TOP':>8}{'roofline ms':>13}"


def _print_kernels(title: str, launches: Sequence[Launch], card: Card) -> None:
    groups = defaultdict(list)
    for launch in launches:
        is_small = launch.name.startswith(("torch.", "cast")) and launch.bytes < _SMALL_BYTES
        groups[launch.direction, "torch's small operators" if is_small else launch.name].append(
            launch
        )
    print(_heading(title))
    for (direction, name), group in groups.items():
        print(_line(f"  {direction:9}{name}", group, card))
    print(_line("  all", launches, card), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, shapes = parser.add_argument, [name for name in SHAPES if name != "tiny"]
    add("--shapes", nargs="+", choices=shapes, default=shapes)
    add("--ranks", nargs="+", type=int, default=[1, 8])
    add("--precisions", nargs="+", choices=get_args(Precision), default=get_args(Precision))
    add("--architecture", choices=list(CARDS), default="sm_90")
    add("--float32-weights", action="store_true", help="as under autocast")
    args = parser.parse_args()
    card, totals = CARDS[args.architecture], []
    dtype = torch.float32 if args.float32_weights else torch.bfloat16
    for name, ranks, precision in product(args.shapes, args.ranks, args.precisions):
        settings = {"ranks": ranks, "precision": precision, "weights_dtype": dtype}
        trace = traced(args.architecture, card.multiprocessors, SHAPES[name], **settings)
        title = f"{name}, {precision}, " + ("one rank" if ranks == 1 else f"each of {ranks} ranks")
        _print_kernels(title, trace.launches, card)
        if trace.wire_bytes:
            print(f"  and {trace.wire_bytes / 1e9:.2f} GB sent to other ranks")
        totals.append(_line(title, trace.launches, card))
    print(_heading(f"Counted for {card.name}; times are estimates"), *totals, sep="\n")


if __name__ == "__main__":
    main()
