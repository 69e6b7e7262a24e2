"""The experts' share of a schedule: what is computed for a batch of tokens, in each direction.

With z = x W1^T + b1 and a = activation(z), a route of weight p adds (p a) W2^T + p b2 to its token.
An adapter's B A is never added to its W: rows go through A and then B, beside the main product.
A *batch* is this rank's own tokens or one wave of received ones; its routes go in *parts*.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import Int8Rows, OuterProduct, Routes, Rows, Weights, sum_dtype
from ..torch_support import span
from .compute_config import ComputeConfig
from .weight_gradients import WeightGradients
from .weights import ExpertWeights

_Terms = dict[str, OuterProduct]  # of the weight gradients, by name
_Products = list[tuple[Rows, Weights]]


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
    def __init__(self, compute: ComputeConfig, weights: ExpertWeights, keeps: bool) -> None:
        self._compute, self._weights, self._keeps = compute.counted(), weights, keeps

    def pack(self) -> None:
        """Quantises the weights once, where several batches will meet each expert."""
        compute, (gate_up, down, *_) = self._compute, self._weights
        if not compute.int8:
            return
        with span("forward weight packing"):
            self._weights = self._weights._replace(
                gate_up=compute.packed(gate_up, compute.activation.gated), down=compute.packed(down)
            )

    def add(self, x: Rows, probs_TK: Tensor, parts: Sequence[Routes], sums: Tensor) -> list[Part]:
        """Adds the routes' outputs to their tokens' sums. Returns what backward needs of them."""
        compute, kernels, kept = self._compute, self._compute.kernels, []
        if compute.batch_invariant and len(parts) > 1:
            self.pack()
        for routes in parts:
            with span("forward experts"):
                part, products = self._first_layer(x, probs_TK, routes)
                if compute.batch_invariant:
                    kernels.sum_rows(self._outputs(products, routes), routes.slots, None, sums)
                else:
                    for rows, weights in products:
                        kernels.matmul_sum(rows, weights, routes, sums)
            kept += [part] * self._keeps
        return kept

    def put(self, x: Rows, probs_TK: Tensor, parts: Sequence[Routes], out: Tensor) -> list[Part]:
        """`add` without the sum: `out` gets a row for each route, by token and then by k."""
        if not parts:
            return []
        kept, all_places = [], torch.cat([routes.order for routes in parts]).argsort().argsort()
        for routes, places in zip(parts, all_places.split([*map(len, parts)]), strict=True):
            with span("forward experts"):
                part, products = self._first_layer(x, probs_TK, routes)
                out.index_copy_(0, places, self._outputs(products, routes))
            kept += [part] * self._keeps
        return kept

    def _first_layer(self, x: Rows, probs_TK: Tensor, routes: Routes) -> tuple[Part, _Products]:
        """What backward needs, and the products whose sum is the routes' outputs."""
        compute, weights, probs = self._compute, self._weights, routes.pick(probs_TK)
        keeps_z = self._keeps and not compute.recompute
        hidden, z = compute.first_layer(x, weights, routes, probs, keeps_z)
        products: _Products = [(hidden, compute.weights_for(hidden, weights.down))]
        if weights.down_a is not None and weights.down_b is not None:
            products.append(
                (compute.low_rank(hidden, weights.down_a, routes.offsets), weights.down_b)
            )
        if weights.down_bias is not None:
            products.append((probs[:, None], weights.down_bias[:, :, None]))
        return Part(routes, probs, z), products

    def _outputs(self, products: _Products, routes: Routes) -> Tensor:
        """Each route's, rounded as for the wire whether it will travel or not."""
        kernels, dtype = self._compute.kernels, self._compute.dtype
        wide = dtype if len(products) == 1 else sum_dtype(dtype)
        terms = (kernels.matmul(*product, routes.offsets, wide) for product in products)
        return reduce(Tensor.add_, terms).to(dtype)


class _Gradient(NamedTuple):
    operand: Rows  # of the main product
    floats: Tensor  # for biases, adapters and weight gradients


class ExpertsBackward:
    """Input gradients are made at once, since other ranks wait for them; weight gradients later."""

    def __init__(
        self, compute: ComputeConfig, weights: ExpertWeights, gradients: WeightGradients
    ) -> None:
        self._compute, self._weights, self._gradients = compute.counted(), weights, gradients
        self._gate_up_LHZ, self._down_LIH = weights.gate_up.mT, weights.down.mT

    def pack(self, wants_dx: bool) -> None:
        """Quantises the weights once, where several batches will meet each expert."""
        packed = self._compute.packed
        if self._compute.int8_backward and wants_dx:
            with span("backward weight packing"):
                self._gate_up_LHZ, self._down_LIH = map(packed, (self._gate_up_LHZ, self._down_LIH))

    def _floating(self, rows: Rows) -> Tensor:
        kernels, dtype = self._compute.kernels, self._compute.backward_dtype
        return kernels.dequantize(rows, dtype) if isinstance(rows, Int8Rows) else rows.to(dtype)

    def add(self, batch: Batch, dy: Rows, dx: Tensor | None, dprobs_TK: Tensor | None) -> None:
        """Adds to those of the batch's gradients that are given. dy is a `gradient_operand`."""
        if not batch.parts:
            return
        compute = self._compute
        with span("backward experts"):
            floats = self._floating(dy)
            both = _Gradient(dy if compute.int8_backward else floats, floats)
            reads_x = self._gradients.wants("gate_up", "gate_up_a", "gate_up_b")
            x = self._floating(batch.x) if reads_x and batch.x is not None else None
        for routes, probs, z in batch.parts:
            with span("backward experts"):
                if z is None and batch.x is not None:
                    _, z = compute.first_layer(batch.x, self._weights, routes, probs, keeps_z=True)
                assert z is not None
                dz, terms = self._second_layer(routes, probs, z, both, dx is not None, dprobs_TK)
                if dz is not None:
                    terms |= self._first_layer(routes, x, dz, dx)
            self._gradients.defer(terms)

    def _second_layer(
        self,
        routes: Routes,
        probs: Tensor,
        z: Tensor,
        gradient: _Gradient,
        wants_dx: bool,
        dprobs_TK: Tensor | None,
    ) -> tuple[Tensor | None, _Terms]:
        """Returns dz, if anything needs it."""
        compute, kernels, weights = self._compute, self._compute.kernels, self._weights
        offsets, tokens, a, b = routes.offsets, routes.tokens, weights.down_a, weights.down_b
        dy = gradient.floats
        dlow = None if b is None else compute.narrow(dy, b.mT, offsets, tokens)
        first_weights = "gate_up", "gate_up_bias", "gate_up_a", "gate_up_b"
        if wants_dx or dprobs_TK is not None or self._gradients.wants(*first_weights):
            term = (
                None if a is None or dlow is None else kernels.matmul(dlow, a.mT, offsets, dy.dtype)
            )
            down = compute.weights_for(gradient.operand, self._down_LIH)
            dz, hidden, dprobs = kernels.down_backward(
                gradient.operand, down, routes, probs, compute.activation, z, term
            )
            if dprobs_TK is not None:
                if weights.down_bias is not None:
                    dprobs += compute.narrow(dy, weights.down_bias[:, None], offsets, tokens)[:, 0]
                routes.put(dprobs_TK, dprobs.to(dprobs_TK.dtype))
        else:
            dz, hidden = None, (compute.activation(z.to(probs.dtype)) * probs[:, None]).to(dy.dtype)

        terms = {
            "down": OuterProduct(dy, hidden, offsets, left_gather=tokens),
            "down_bias": OuterProduct(probs[:, None], dy, offsets, right_gather=tokens),
        }
        if a is not None and dlow is not None:
            low = compute.narrow(hidden, a, offsets)
            terms["down_a"] = OuterProduct(dlow, hidden, offsets)
            terms["down_b"] = OuterProduct(dy, low, offsets, left_gather=tokens)
        return dz, terms

    def _first_layer(
        self, routes: Routes, x: Tensor | None, dz: Tensor, dx: Tensor | None
    ) -> _Terms:
        compute, kernels, weights = self._compute, self._compute.kernels, self._weights
        offsets, tokens, a, b = routes.offsets, routes.tokens, weights.gate_up_a, weights.gate_up_b
        terms = {"gate_up_bias": OuterProduct(dz.new_ones(len(dz), 1), dz, offsets)}
        if dx is not None:
            rows = compute.gradient_operand(dz)
            kernels.matmul_sum(rows, compute.weights_for(rows, self._gate_up_LHZ), routes, dx)
        if x is not None:
            terms["gate_up"] = OuterProduct(dz, x, offsets, right_gather=tokens)
        if a is not None and b is not None:
            dlow = compute.narrow(dz, b.mT, offsets)
            if dx is not None:
                kernels.matmul_sum(dlow, a.mT, routes, dx)
            if x is not None:
                terms["gate_up_a"] = OuterProduct(dlow, x, offsets, right_gather=tokens)
                terms["gate_up_b"] = OuterProduct(
                    dz, compute.narrow(x, a, offsets, tokens), offsets
                )
        return terms
