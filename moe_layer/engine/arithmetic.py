"""The experts' arithmetic: forward, the input gradients (dgrad), and the operands of wgrad.

With z = x W1^T + b1 and a = activation(z), a route of weight p adds (p a) W2^T + p b2 to its token.
An adapter's B A is never added to its W: rows go through A and then B, beside the main product.

A *batch* is a rank's own tokens, or one wave of received ones. Its routes are sorted by expert, and
go through the kernels in *parts*, which are runs of them that fit the workspace.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import (
    Activation,
    Int8Rows,
    Kernels,
    OuterProduct,
    PackedWeights,
    Routes,
    Rows,
    TokenSums,
    Weights,
    sum_dtype,
)
from ..kernels.invariant import InvariantActivation
from ..kernels.sums import ALL_TOKENS
from ..torch_support import span
from .options import Int8Use, Options
from .pack_cache import reused
from .weights import ExpertWeights
from .wgrad import WeightGradients

_Terms = dict[str, OuterProduct]  # of the weight gradients, by the weight's name
_Products = list[tuple[Rows, Weights]]


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """The engine chooses every dtype itself."""
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def z_dtype(dtype: torch.dtype, int8: Int8Use) -> torch.dtype:
    """In which z is saved for backward."""
    return torch.bfloat16 if int8.forward and dtype.itemsize > 2 else dtype


def backward_dtype(kernels: Kernels, int8: Int8Use, dtype: torch.dtype) -> torch.dtype:
    """Of backward's floating operands. Between two roundings to int8, only their range matters."""
    if int8.dgrad:
        return torch.bfloat16
    return kernels.int8_backward_dtype(dtype) if int8.forward else dtype


def rows_in(rows: Rows, tokens: slice) -> Rows:
    if isinstance(rows, Int8Rows):
        return Int8Rows(rows.values[tokens], rows.scales[tokens], rows.rotated)
    return rows[tokens]


class ComputeConfig(NamedTuple):
    """On which kernels and in which types the experts compute, and the operands that this takes."""

    kernels: Kernels
    dtype: torch.dtype  # of tokens and outputs
    activation: Activation
    options: Options
    max_part_rows: int | None = None

    def forward_operand(self, rows: Tensor) -> Rows:
        options = self.options
        return self.kernels.quantize(rows, options.rotate) if options.int8.forward else rows

    def dgrad_operand(self, gradient: Tensor) -> Rows:
        options = self.options
        return self.kernels.quantize(gradient, options.rotate) if options.int8.dgrad else gradient

    def weights_for(self, rows: Rows, weights: Weights, gated: bool = False) -> Weights:
        """The operand that multiplies these rows: a cached pack, if there is one."""
        is_int8 = isinstance(rows, Int8Rows)
        return reused(self.kernels, weights, self.options.rotate, gated) if is_int8 else weights

    def packed(self, weights: Weights, gated: bool = False) -> Weights:
        weights = reused(self.kernels, weights, self.options.rotate, gated)
        if isinstance(weights, PackedWeights):
            return weights
        return self.kernels.pack(weights, self.options.rotate, gated)

    def converted(
        self, weights: Weights, int8: bool, dtype: torch.dtype, gated: bool = False
    ) -> Weights:
        """Weights for several GEMMs: packed if the rows are `int8`, or else as rows of `dtype` need
        them. A released pack's transpose goes through floats to be packed again."""
        if not int8 or (isinstance(weights, PackedWeights) and weights.transposed):
            weights = self.kernels.floating_weights(weights, dtype)
        return self.packed(weights, gated) if int8 else weights

    def is_cut(self, routes: Routes) -> bool:
        return len(routes) > (self.max_part_rows or len(routes))

    def narrow(
        self, rows: Rows, factor: Weights, offsets: Tensor, gather: Tensor | None = None
    ) -> Tensor:
        """[R, r]: rows times a factor of an adapter, or any other matrix of few outputs."""
        return self.kernels.matmul(rows, factor, offsets, sum_dtype(self.dtype), gather)

    def low_rank(
        self, rows: Rows, a: Weights, offsets: Tensor, gather: Tensor | None = None
    ) -> Rows:
        """Forward's operand for an adapter's B. Only in int8 is its sum the same in every batch."""
        low = self.narrow(rows, a, offsets, gather)
        return self.forward_operand(low) if self.options.batch_invariant else low

    def first_layer(
        self, x: Rows, weights: ExpertWeights, part: "Part", returns_z: bool
    ) -> tuple[Rows, Tensor | None]:
        """The weighted activation p a, and z if asked for: in `part.z`, if there is one."""
        routes, term = part.routes, None
        if weights.gate_up_a is not None and weights.gate_up_b is not None:
            low = self.low_rank(x, weights.gate_up_a, routes.offsets, routes.tokens)
            term = self.kernels.matmul(low, weights.gate_up_b, routes.offsets, self.dtype)
        dtype = z_dtype(self.dtype, self.options.int8) if returns_z else None
        activation = self.activation
        if self.options.batch_invariant:
            activation = InvariantActivation(**vars(activation))
        gate_up = self.weights_for(x, weights.gate_up, activation.gated)
        return self.kernels.gate_up(
            x, gate_up, weights.gate_up_bias, routes, part.probs, activation, dtype, term, part.z
        )


class Part(NamedTuple):
    """A run of a batch's routes, with views of their probs and z."""

    rows: slice
    routes: Routes
    probs: Tensor
    z: Tensor | None


class Batch(NamedTuple):
    """Tokens with their routes. This is also all that backward keeps of them.

    z is one tensor, and parts are made as they are needed. Tensors of its own for each part would
    lie between that part's freed ones, and keep the allocator from using their memory again.
    """

    x: Rows | None  # None once backward is known not to read it
    routes: Routes
    probs: Tensor  # [R]
    z: Tensor | None  # [R, Z]

    def parts(self, max_rows: int | None, rows: range | None = None) -> Iterator[Part]:
        """Equal parts of the given sorted rows, or of all."""
        rows = range(len(self.routes)) if rows is None else rows
        if len(rows) == len(self.routes) and 0 < len(rows) <= (max_rows or len(rows)):
            yield Part(slice(None), self.routes, self.probs, self.z)
            return
        count = -(-len(rows) // (max_rows or len(rows) or 1))
        for index in range(count):
            run = slice(*(rows.start + len(rows) * end // count for end in (index, index + 1)))
            routes = self.routes.between(run.start, run.stop)
            yield Part(run, routes, self.probs[run], None if self.z is None else self.z[run])

    def of_experts(self, experts: range, rows: slice) -> "Batch":
        """A view for weights that hold only these experts, whose routes are those `rows`."""
        routes = self.routes
        if rows.stop - rows.start < len(routes):
            routes = routes.between(rows.start, rows.stop)
        routes = replace(routes, offsets=routes.offsets[experts.start : experts.stop + 1].clone())
        return Batch(self.x, routes, self.probs[rows], None if self.z is None else self.z[rows])

    def flatten(self) -> list[Tensor | None]:
        x = [self.x.values, self.x.scales] if isinstance(self.x, Int8Rows) else [self.x, None]
        return [*x, self.routes.order, self.routes.offsets, self.probs, self.z]

    @staticmethod
    def unflatten(tensors: Iterator[Tensor], table: tuple[int, int], rotated: bool) -> "Batch":
        """`table` is the shape of the table of slots that the routes are in."""
        values, scales = next(tensors), next(tensors)
        x = values if scales is None else Int8Rows(values, scales, rotated)
        return Batch(x, Routes(next(tensors), next(tensors), *table), next(tensors), next(tensors))


class ExpertsForward:
    """Runs batches through the experts. `saves` says whether a backward pass will follow."""

    def __init__(self, config: ComputeConfig, weights: ExpertWeights, saves: bool) -> None:
        self.config, self._weights = config, weights
        self._saves_z = saves and not config.options.recompute

    def convert_weights(self) -> None:
        """Quantises or casts them once, where several batches will meet each expert."""
        config, (gate_up, down, *_) = self.config, self._weights
        int8, gated = config.options.int8.forward, config.activation.gated
        with span("forward weight packing"):
            gate_up = config.converted(gate_up, int8, config.dtype, gated)
            down = config.converted(down, int8, config.dtype)
        self._weights = self._weights._replace(gate_up=gate_up, down=down)

    def with_weights(self, weights: ExpertWeights) -> "ExpertsForward":
        """Other experts for the same batches, with their weights converted."""
        others = ExpertsForward(self.config, weights, self._saves_z)
        others.convert_weights()
        return others

    def _parts(self, batch: Batch, rows: range | None = None) -> Iterator[Part]:
        # A part quantises only the experts that it meets, but would cast them all.
        if self.config.is_cut(batch.routes) and not self.config.options.int8.forward:
            self.convert_weights()
        return batch.parts(self.config.max_part_rows, rows)

    def batch(self, x: Rows, probs_TK: Tensor, routes: Routes) -> Batch:
        """With room for z, which `add` or `put` fills."""
        z, config = None, self.config
        if self._saves_z:
            dtype = z_dtype(config.dtype, config.options.int8)
            z = probs_TK.new_empty(len(routes), self._weights.gate_up.shape[1], dtype=dtype)
        return Batch(x, routes, routes.pick(probs_TK), z)

    def add(
        self, batch: Batch, sums: TokenSums, tokens: slice = ALL_TOKENS, rows: range | None = None
    ) -> None:
        """Adds the outputs of the batch's routes, or of a run of them, to its `tokens`' sums."""
        config = self.config
        assert batch.x is not None
        for part in self._parts(batch, rows):
            with span("forward experts"):
                hidden, _ = config.first_layer(batch.x, self._weights, part, self._saves_z)
                products = self._second_layer(hidden, part)
                if config.options.batch_invariant:
                    sums.add_rows(self._outputs(products, part.routes), part.routes, tokens)
                else:
                    sums.add_products(config.kernels, products, part.routes, tokens)

    def put(self, batch: Batch, out_RH: Tensor, places: Tensor) -> None:
        """`add` without the sum: each route's output goes to its place in `out_RH`."""
        config = self.config
        assert batch.x is not None
        for part in self._parts(batch):
            with span("forward experts"):
                hidden, _ = config.first_layer(batch.x, self._weights, part, self._saves_z)
                outputs = self._outputs(self._second_layer(hidden, part), part.routes)
                out_RH.index_copy_(0, places[part.rows], outputs)

    def _second_layer(self, hidden: Rows, part: Part) -> _Products:
        """The products whose sum is the routes' outputs."""
        config, weights = self.config, self._weights
        products: _Products = [(hidden, config.weights_for(hidden, weights.down))]
        if weights.down_a is not None and weights.down_b is not None:
            low = config.low_rank(hidden, weights.down_a, part.routes.offsets)
            products.append((low, weights.down_b))
        if weights.down_bias is not None:
            products.append((part.probs[:, None], weights.down_bias[:, :, None]))
        return products

    def _outputs(self, products: _Products, routes: Routes) -> Tensor:
        """Each route's output, rounded as for the wire whether it will travel or not."""
        kernels, dtype = self.config.kernels, self.config.dtype
        wide = dtype if len(products) == 1 else sum_dtype(dtype)
        terms = (kernels.matmul(*product, routes.offsets, wide) for product in products)
        return reduce(Tensor.add_, terms).to(dtype)


class _Gradient(NamedTuple):
    operand: Rows  # of the main product
    floats: Tensor  # for biases, adapters and wgrad


class ExpertsBackward:
    """The dgrad of batches, made at once since other ranks wait for it. The operands of their wgrad
    go to `gradients`."""

    def __init__(
        self, config: ComputeConfig, weights: ExpertWeights, gradients: WeightGradients
    ) -> None:
        self.config, self._weights, self._gradients = config, weights, gradients
        self._gate_up_LHZ, self._down_LIH = weights.gate_up.mT, weights.down.mT
        self._is_converted = False

    def convert_weights(self, wants_dx: bool) -> None:
        """Quantises or casts them once, where several GEMMs will read each expert."""
        config, int8 = self.config, self.config.options.int8
        if self._is_converted:
            return
        self._is_converted, dtype = True, backward_dtype(config.kernels, int8, config.dtype)
        with span("backward weight packing"):
            if config.options.recompute and not int8.forward:
                gate_up = config.converted(self._weights.gate_up, False, dtype)
                self._weights, self._gate_up_LHZ = (
                    self._weights._replace(gate_up=gate_up),
                    gate_up.mT,
                )
            elif wants_dx:
                self._gate_up_LHZ = config.converted(self._gate_up_LHZ, int8.dgrad, dtype)
            if wants_dx or not int8.dgrad:
                self._down_LIH = config.converted(self._down_LIH, int8.dgrad, dtype)

    def _floating(self, rows: Rows) -> Tensor:
        kernels, options = self.config.kernels, self.config.options
        dtype = backward_dtype(kernels, options.int8, self.config.dtype)
        return kernels.dequantize(rows, dtype) if isinstance(rows, Int8Rows) else rows.to(dtype)

    def add(
        self,
        batch: Batch,
        dy: Rows,
        dx: TokenSums | None,
        dprobs_TK: Tensor | None,
        own_tokens: slice | None = None,
    ) -> None:
        """Adds to those of the gradients that are given. dy is the batch's `dgrad_operand`. If the
        batch is no wave, `own_tokens` are its lines in the gradients."""
        if not len(batch.routes):
            return
        config, tokens = self.config, own_tokens or ALL_TOKENS
        dprobs_TK = None if dprobs_TK is None else dprobs_TK[tokens]
        reads_again = config.options.recompute or config.is_cut(batch.routes)
        if reads_again and not config.options.int8.dgrad:
            self.convert_weights(dx is not None)
        with span("backward experts"):
            floats = self._floating(dy)
            both = _Gradient(dy if config.options.int8.dgrad else floats, floats)
            reads_x = self._gradients.wants("gate_up", "gate_up_a", "gate_up_b")
            x = self._floating(batch.x) if reads_x and batch.x is not None else None
        # The workspace leaves out what has the size of the input, and what forward has saved.
        free = (floats, x) if own_tokens else (x if x is batch.x else None,)
        for part in batch.parts(config.max_part_rows):
            with span("backward experts"):
                if part.z is None and batch.x is not None:
                    _, z = config.first_layer(batch.x, self._weights, part, returns_z=True)
                    part = part._replace(z=z)
                dz, terms = self._second_layer(part, both, dx is not None, dprobs_TK)
                if dz is not None:
                    terms |= self._first_layer(part.routes, x, dz, dx, tokens)
            self._gradients.defer(terms, len(part.routes), free)

    def _second_layer(
        self, part: Part, gradient: _Gradient, wants_dx: bool, dprobs_TK: Tensor | None
    ) -> tuple[Tensor | None, _Terms]:
        """Returns dz, if anything needs it."""
        config, kernels, weights = self.config, self.config.kernels, self._weights
        (_, routes, probs, z), dy = part, gradient.floats
        assert z is not None
        offsets, tokens, a, b = routes.offsets, routes.tokens, weights.down_a, weights.down_b
        dlow = None if b is None else config.narrow(dy, b.mT, offsets, tokens)
        first_weights = "gate_up", "gate_up_bias", "gate_up_a", "gate_up_b"
        if wants_dx or dprobs_TK is not None or self._gradients.wants(*first_weights):
            term = (
                None if a is None or dlow is None else kernels.matmul(dlow, a.mT, offsets, dy.dtype)
            )
            down = config.weights_for(gradient.operand, self._down_LIH)
            dz, hidden, dprobs = kernels.down_backward(
                gradient.operand, down, routes, probs, config.activation, z, term
            )
            if dprobs_TK is not None:
                if weights.down_bias is not None:
                    dprobs += config.narrow(dy, weights.down_bias[:, None], offsets, tokens)[:, 0]
                kernels.put(routes, dprobs_TK, dprobs.to(dprobs_TK.dtype))
        else:
            dz, hidden = None, (config.activation(z.to(probs.dtype)) * probs[:, None]).to(dy.dtype)

        terms = {
            "down": OuterProduct(dy, hidden, offsets, left_gather=tokens),
            "down_bias": OuterProduct(probs[:, None], dy, offsets, right_gather=tokens),
        }
        if a is not None and dlow is not None and self._gradients.wants("down_a", "down_b"):
            low = config.narrow(hidden, a, offsets)
            terms["down_a"] = OuterProduct(dlow, hidden, offsets)
            terms["down_b"] = OuterProduct(dy, low, offsets, left_gather=tokens)
        return dz, terms

    def _first_layer(
        self, routes: Routes, x: Tensor | None, dz: Tensor, dx: TokenSums | None, lines: slice
    ) -> _Terms:
        config, kernels, weights = self.config, self.config.kernels, self._weights
        offsets, tokens, a, b = routes.offsets, routes.tokens, weights.gate_up_a, weights.gate_up_b
        terms, products = {}, _Products()
        if self._gradients.wants("gate_up_bias"):
            terms["gate_up_bias"] = OuterProduct(dz.new_ones(len(dz), 1), dz, offsets)
        if dx is not None:
            rows = config.dgrad_operand(dz)
            products.append((rows, config.weights_for(rows, self._gate_up_LHZ)))
        if x is not None:
            terms["gate_up"] = OuterProduct(dz, x, offsets, right_gather=tokens)
        if a is not None and b is not None:
            dlow = config.narrow(dz, b.mT, offsets)
            products.append((dlow, a.mT))
            if x is not None:
                terms["gate_up_a"] = OuterProduct(dlow, x, offsets, right_gather=tokens)
                terms["gate_up_b"] = OuterProduct(dz, config.narrow(x, a, offsets, tokens), offsets)
        if dx is not None:
            dx.add_products(kernels, products, routes, lines)
        return terms
