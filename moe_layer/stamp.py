"""Telling that a weight has changed since it was packed."""

from typing import NamedTuple

from torch import Tensor


def version_of(weight: Tensor) -> int:
    return 0 if weight.is_inference() else weight._version


def storage_of(parameter: Tensor) -> Tensor:
    """The tensor that holds the values. A DTensor's `to_local` would give only a view of it."""
    return getattr(parameter, "_local_tensor", parameter)


class Stamp(NamedTuple):
    source: Tensor  # held, so that its address cannot go to another tensor
    version: int
    # Writes through `.data` change no version. Where it is cheap to look, a few values show them.
    watched: Tensor | None
    seen: Tensor | None

    @staticmethod
    def of(weight: Tensor) -> "Stamp":
        version, source = version_of(weight), weight.detach()
        watched = source[..., -1, :8] if source.is_cpu and source.numel() else None
        return Stamp(source, version, watched, None if watched is None else watched.clone())

    def fits(self, weight: Tensor) -> bool:
        return (
            weight.data_ptr() == self.source.data_ptr()
            and (weight.is_inference() or weight._version == self.version)
            and (self.watched is None or self.seen is None or self.watched.equal(self.seen))
        )
