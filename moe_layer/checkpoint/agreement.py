"""Noticing when the ranks differ in what is stored from only one of them."""

import math
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..sharding.local_shard import LocalShard
from . import plain_values
from .errors import CheckpointError, listed
from .ranks import Ranks

_SUMS = 13  # a prime, so that the rows of a matrix do not all start at the same sum
_BLOCK = _SUMS << 14
_NOISE = 1e-11  # of our own sums, whose order depends on the device and its threads
_ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 1e-5, torch.float64: 1e-9}
_REMEDY = (
    "All ranks of process_group must hold the same model: keep replicas in step, give each "
    "pipeline stage a group and a folder of its own, and leave a model that Megatron has split to "
    "megatron.core.dist_checkpointing"
)


def check_equal(summary: Mapping[str, str], ranks: Ranks) -> None:
    first = ranks.first(summary)
    with ranks.together():
        if differing := {name for name, _ in summary.items() ^ first.items()}:
            raise CheckpointError(
                f"the ranks must agree on {listed(differing)}, but differ. {_REMEDY}"
            )


def compare_copies(
    shards: Mapping[str, LocalShard],
    values: Mapping[str, object],
    buffers: Mapping[str, bool],
    ranks: Ranks,
) -> set[str]:
    """Refuses shards whose copies differ. Those that differ only by rounding, `buffers` and
    `values` get a warning, except the buffers marked True, which are each rank's own by design.

    Returns the names that this rank must leave to an earlier one.
    """
    if ranks.size == 1:
        return set()
    with ranks.together():
        # Had shards this small any copies, the ranks would not hold the whole, which is refused.
        sketches = {
            (name, shard.offsets): _sketch(shard.local)
            for name, shard in shards.items()
            if shard.local.numel() * ranks.size > math.prod(shard.shape)
        }
        prints = {name: plain_values.fingerprint(value) for name, value in values.items()}
    firsts: dict[object, _Sketch] = {}
    distances: dict[str, float] = {}
    unlike: set[str] = set()
    later: list[set[str]] = []
    for its_sketches, its_prints in ranks.collect((sketches, prints)):
        unlike |= {name for name, _ in its_prints.items() ^ prints.items()}
        later.append({key[0] for key in its_sketches if key in firsts})
        for key, sketch in its_sketches.items():
            if (distance := firsts.setdefault(key, sketch).distance(sketch)) > _NOISE:
                distances[key[0]] = max(distance, distances.get(key[0], 0))
    distances, unlike, left = ranks.scatter(
        [(distances, unlike, names & distances.keys()) for names in later]
    )

    with ranks.together():
        far = {n for n, d in distances.items() if d > _ROUNDING.get(shards[n].local.dtype, 0)}
        if refused := far - buffers.keys():
            raise CheckpointError(
                f"the ranks hold different values of {listed(refused)}, and only one rank's would "
                f"be stored. {_REMEDY}"
            )
        if noted := unlike | {name for name in distances if not buffers.get(name)}:
            warnings.warn(
                f"the ranks differ in {listed(noted)}; the checkpoint holds the first rank's",
                stacklevel=3,
            )
    return left


class _Sketch(NamedTuple):
    """Sums are linear, so two tensors' sketches lie about as far apart as the tensors do."""

    norm: float
    sums: list[float]

    def distance(self, other: "_Sketch") -> float:
        """Relative to the norm."""
        apart = math.dist([self.norm, *self.sums], [other.norm, *other.sums])
        return apart and apart / max(self.norm, other.norm, math.ulp(0))


def _sketch(tensor: Tensor) -> _Sketch:
    """One pass in float64, which devices other than CUDA's may lack."""
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    device = tensor.device if tensor.is_cuda else torch.device("cpu")
    total = torch.zeros(1 + _SUMS, dtype=torch.float64, device=device)
    for block in tensor.reshape(-1).split(_BLOCK):
        wide = total.new_zeros(math.ceil(len(block) / _SUMS), _SUMS)
        flat = wide.view(-1)
        flat[: len(block)] = block.to(device)
        flat.nan_to_num_(math.pi, math.e, -math.e)  # a mask of -inf must not hide the rest
        total[0] += flat.dot(flat)
        total[1:] += wide.sum(0)
    squares, *sums = total.tolist()
    return _Sketch(math.sqrt(squares), sums)
