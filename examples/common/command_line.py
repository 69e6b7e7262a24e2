"""What the examples share as programs: reading options, and stopping all ranks with one message."""

import argparse
import math
import sys
from typing import NoReturn

import torch.distributed as dist


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and positive, got {text}")
    return float(text)


def stop_if_any_failed(fault: str | None) -> None:
    """All ranks call this together. One of them says why they stop."""
    faults = [fault]
    if dist.is_initialized():
        faults *= dist.get_world_size()
        dist.all_gather_object(faults, fault)
    if any(faults):
        stop(next(filter(None, faults)))


def stop(reason: str) -> NoReturn:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"error: {reason}", file=sys.stderr, flush=True)
    if dist.is_initialized():
        dist.barrier()  # a launcher kills the other ranks as soon as one has left
        dist.destroy_process_group()
    sys.exit(1)
