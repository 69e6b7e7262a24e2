"""The experts' share of a schedule: what is computed for a batch of tokens, in each direction.

With z = x W1^T + b1 and a = activation(z), a route of weight p adds (p a) W2^T + p b2 to its token.
A *batch* is this rank's own tokens or one wave of received ones; its routes go in *parts*.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from ..kernels import Activation, Int8Rows, Kernels, OuterProduct, Routes, Rows, Weights, sum_dtype
from .weight_gradients import WeightGradients
from .weights import ExpertWeights


@dataclass(frozen=True)
class Recipe:
    """How the experts compute."""

    kernels: Kernels
    dtype: torch.dtype  # of tokens and outputs
    activation: Activation
    int8: bool
    rotate: bool
    recompute: bool

    @property
    def z_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.int8 and self.dtype.itemsize > 2 else self.dtype

    @property
    def backward_dtype(self) -> torch.dtype:
        return self.kernels.int8_backward_dtype(self.dtype) if self.int8 else self.dtype


class Part(NamedTuple):
    routes: Routes
    probs: Tensor  # [R]
    z: Tensor | None  # [R, Z]


@dataclass
class Batch:
    """What backward needs of a batch."""

    x: Rows | None
    parts: list[Part] = field(default_factory=list)

    def flatten(self) -> Iterator[Tensor | None]:
        yield from (
            (self.x.values, self.x.scales) if isinstance(self.x, Int8Rows) else (self.x, None)
        )
        for routes, probs, z in self.parts:
            yield from (routes.order, routes.offsets, probs, z)

    @staticmethod
    def unflatten(
        tensors: Iterator[Tensor], parts: int, table_shape: tuple[int, int], rotated: bool
    ) -> "Batch":
        values, scales = next(tensors), next(tensors)
        batch = Batch(values if scales is None else Int8Rows(values, scales, rotated))
        for _ in range(parts):
            routes = Routes(next(tensors), next(tensors), *table_shape)
            batch.parts.append(Part(routes, next(tensors), next(tensors)))
        return batch


class ExpertsForward:
    def __init__(self, recipe: Recipe, weights: ExpertWeights, keeps: bool) -> None:
        self._recipe, self._weights, self._keeps = recipe, weights, keeps
        self._gate_up: Weights = weights.gate_up
        self._down: Weights = weights.down

    def pack(self) -> None:
        """Quantises the weights once, where several batches will meet each expert."""
        recipe, weights = self._recipe, self._weights
        if recipe.int8:
            with record_function("moe_layer: forward weight packing"):
                gated = recipe.activation.gated
                self._gate_up = recipe.kernels.pack(weights.gate_up, recipe.rotate, gated)
                self._down = recipe.kernels.pack(weights.down, recipe.rotate, False)

    def add(self, x: Rows, probs_TK: Tensor, parts: Sequence[Routes], sums: Tensor) -> list[Part]:
        """Adds the routes' outputs to their tokens' sums. Returns what backward needs of them."""
        recipe, kernels, weights = self._recipe, self._recipe.kernels, self._weights
        z_dtype = recipe.z_dtype if self._keeps and not recipe.recompute else None
        kept = []
        for routes in parts:
            with record_function("moe_layer: forward experts"):
                probs = routes.pick(probs_TK)
                hidden, z = kernels.gate_up(
                    x,
                    self._gate_up,
                    weights.gate_up_bias,
                    routes,
                    probs,
                    recipe.activation,
                    z_dtype,
                )
                kernels.matmul_sum(hidden, self._down, routes, sums)
                if weights.down_bias is not None:
                    kernels.matmul_sum(probs[:, None], weights.down_bias[:, :, None], routes, sums)
            if self._keeps:
                kept.append(Part(routes, probs, z))
        return kept


class ExpertsBackward:
    """Input gradients are made at once, since other ranks wait for them; weight gradients later."""

    def __init__(self, recipe: Recipe, weights: ExpertWeights, gradients: WeightGradients) -> None:
        self._recipe, self._weights, self._gradients = recipe, weights, gradients

    def add(self, batch: Batch, dy: Tensor, dx: Tensor | None, dprobs_TK: Tensor | None) -> None:
        """Adds to those of the batch's gradients that are given."""
        if not batch.parts:
            return
        recipe = self._recipe
        with record_function("moe_layer: backward experts"):
            dy = dy.to(recipe.backward_dtype)
            x = batch.x if self._gradients.wants("gate_up") else None
            if isinstance(x, Int8Rows):
                x = recipe.kernels.dequantize(x, recipe.backward_dtype)
        for part in batch.parts:
            with record_function("moe_layer: backward experts"):
                terms = self._add_part(part, self._z(batch, part), x, dy, dx, dprobs_TK)
            self._gradients.defer(terms)

    def _z(self, batch: Batch, part: Part) -> Tensor:
        recipe, weights, (routes, probs, z) = self._recipe, self._weights, part
        if z is None and batch.x is not None:
            first_layer = weights.gate_up, weights.gate_up_bias
            _, z = recipe.kernels.gate_up(
                batch.x, *first_layer, routes, probs, recipe.activation, recipe.z_dtype
            )
        assert z is not None
        return z

    def _add_part(
        self,
        part: Part,
        z: Tensor,
        x: Tensor | None,
        dy: Tensor,
        dx: Tensor | None,
        dprobs_TK: Tensor | None,
    ) -> dict[str, OuterProduct]:
        """Returns the part's terms of the weight gradients."""
        recipe, kernels, weights = self._recipe, self._recipe.kernels, self._weights
        routes, probs, _ = part
        offsets, tokens = routes.offsets, routes.tokens
        terms = {"down_bias": OuterProduct(probs[:, None], dy, offsets, right_gather=tokens)}
        if (
            dx is None
            and dprobs_TK is None
            and not self._gradients.wants("gate_up", "gate_up_bias")
        ):
            hidden = (recipe.activation(z.to(probs.dtype)) * probs[:, None]).to(dy.dtype)
            return terms | {"down": OuterProduct(dy, hidden, offsets, left_gather=tokens)}

        dz, hidden, dprobs = kernels.down_backward(
            dy, weights.down, routes, probs, recipe.activation, z
        )
        if dx is not None:
            kernels.matmul_sum(dz, weights.gate_up.mT, routes, dx)
        if dprobs_TK is not None:
            if weights.down_bias is not None:
                bias = weights.down_bias[:, None]
                dprobs += kernels.matmul(dy, bias, offsets, sum_dtype(dy.dtype), tokens)[:, 0]
            dprobs_TK.view(-1)[routes.order] = dprobs

        terms["down"] = OuterProduct(dy, hidden, offsets, left_gather=tokens)
        terms["gate_up_bias"] = OuterProduct(dz.new_ones(len(dz), 1), dz, offsets)
        if x is not None:
            terms["gate_up"] = OuterProduct(dz, x, offsets, right_gather=tokens)
        return terms
