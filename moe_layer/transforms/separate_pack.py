"""What `freeze` leaves on experts that each have parameters of their own, as Megatron's do."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..engine.pack_cache import WeightSnapshot, all_match
from ..kernels import PackedWeights, WeightList
from ..sharding.discovery import ADAPTERS, ExpertsAccessor


class SeparatePack(nn.Module):
    """`Int8Pack` without a release. It packs at the first use, and after every change."""

    def __init__(self, accessor: ExpertsAccessor) -> None:
        super().__init__()
        self._trained = [parameter for parameter in _base(accessor) if parameter.requires_grad]
        self._packs: list[PackedWeights] = []
        self._snapshots: list[WeightSnapshot] = []

    def freeze(self, accessor: ExpertsAccessor, release: bool, ready: object) -> None:
        for parameter in _base(accessor):
            parameter.requires_grad_(False).grad = None
        self.renew(accessor)

    def thaw(self, accessor: ExpertsAccessor) -> None:
        for parameter in self._trained:
            parameter.requires_grad_()

    def end_release(self, accessor: ExpertsAccessor) -> None:
        """There is none."""

    def renew(self, accessor: ExpertsAccessor) -> None:
        self._packs, self._snapshots = [], []

    def read(self, accessor: ExpertsAccessor) -> list[PackedWeights]:
        """Packs that match the module's weights, or none if it must use those themselves."""
        projections = [accessor.matrices(name) for name in accessor.names]
        matrices = [matrix for projection in projections for matrix in projection]
        if accessor.under_fsdp or any(matrix.requires_grad for matrix in matrices):
            self.renew(accessor)
        elif not all_match(self._snapshots, matrices):
            options, gated = accessor.options, (accessor.activation.gated, False)
            kernels = options.kernels(matrices[0].device, matrices[0].dtype)
            sources: list[Any] = [WeightList(tuple(projection)) for projection in projections]
            with torch.inference_mode(False), torch.no_grad():
                self._packs = [
                    replace(kernels.pack(source, options.rotate, is_gated), source=source)
                    for source, is_gated in zip(sources, gated, strict=True)
                ]
                self._snapshots = [WeightSnapshot.of(matrix) for matrix in matrices]
        return self._packs


def _base(accessor: ExpertsAccessor) -> list[torch.Tensor]:
    """The experts' weights and biases."""
    adapters = {getattr(accessor.adapter_holder, name, None) for name in ADAPTERS}
    return [parameter for parameter in accessor.experts_held() if parameter not in adapters]
