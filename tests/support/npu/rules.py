"""What the emulated operators share. Their limits are written out apart from the package's."""

import torch

HALVES = torch.bfloat16, torch.float16
FLOATS = *HALVES, torch.float32
SOC_VERSIONS = {"910A": 104, "A2": 220, "A3": 250, "950": 260}
state = {
    "chip": "A2",
    "lagging": False,  # whether the device is behind the host, so that no event has happened yet
    "internal_formats": True,  # whether a cast to NZ is honoured
}


class LimitError(Exception):
    """A call that the vendor's documents do not allow."""


def require(condition, limit):
    if not condition:
        raise LimitError(limit)


def unwritten(shape, dtype):
    """NaN, or for integers a value that no right answer is likely to be."""
    junk = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max - 2
    return torch.full(tuple(shape), junk, dtype=dtype)


def is_nz(tensor):
    return "nz_shape" in vars(tensor.untyped_storage())


def as_nz(tensor):
    tiled = tensor.clone()
    vars(tiled.untyped_storage())["nz_shape"] = tensor.shape
    return tiled


def values_of(tensor):
    """Of an operand that may be in NZ."""
    if is_nz(tensor):
        whole = tensor.shape == vars(tensor.untyped_storage())["nz_shape"]
        require(whole and tensor.is_contiguous(), "no view of an NZ tensor")
    return tensor


def per_token_int8(rows, keeps_odd_scales=False):
    """Rows that are all zeros or not finite get junk. Their scale looks harmless, unless the
    operator's kernel is known to write the row's peak / 127 whatever that is."""
    peaks = rows.float().abs().amax(-1)
    defined = peaks.isfinite() & (peaks > 0)
    values = (rows.float() / (peaks / 127)[..., None]).round().where(defined[..., None], 77)
    return values.to(torch.int8), (peaks / 127).where(defined | keeps_odd_scales, 1.0)
