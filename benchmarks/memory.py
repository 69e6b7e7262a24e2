"""What a layer keeps for backward, at the fine shape in bf16."""

import argparse
from functools import partial

import torch

from . import candidates
from .measure import kept_bytes
from .workload import SHAPES, make_workload


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    work = make_workload(SHAPES["fine"])
    ours = partial(candidates.ours, work, torch.bfloat16)
    layers = {
        "transformers": candidates.transformers_block(work, torch.bfloat16),
        **{f"moe_layer {p}": ours(precision=p) for p in ("float", "int8", "int8_full")},
        "moe_layer int8, recompute": ours(recompute=True),
    }
    for name, layer in layers.items():
        kept = kept_bytes(partial(layer.forward, layer.x), layer.module.parameters())
        print(f"{name:28}{kept / 2**20:6.1f} MiB")


if __name__ == "__main__":
    main()
