"""What the emulated operators share. Their limits are written out apart from the package's."""

import torch

HALVES = torch.bfloat16, torch.float16
FLOATS = *HALVES, torch.float32
SOC_VERSIONS = {"910A": 104, "A2": 220, "A3": 250, "950": 260}
state = {"chip": "A2"}


class LimitError(Exception):
    """A call that the vendor's documents do not allow."""


def require(condition, limit):
    if not condition:
        raise LimitError(limit)


def unwritten(shape, dtype):
    """NaN, or for integers a value that no right answer is likely to be."""
    junk = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max - 2
    return torch.full(tuple(shape), junk, dtype=dtype)


def per_token_int8(rows):
    """Rows that are all zeros or not finite get junk under a harmless-looking scale."""
    peaks = rows.float().abs().amax(-1)
    defined = peaks.isfinite() & (peaks > 0)
    values = (rows.float() / (peaks / 127)[..., None]).round().where(defined[..., None], 77)
    return values.to(torch.int8), (peaks / 127).where(defined, 1.0)
