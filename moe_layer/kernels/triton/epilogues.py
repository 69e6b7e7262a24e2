"""What the grouped GEMMs do with a tile of sums: store it, activate it, or go back through that.

An epilogue takes the tile in float32 `strips` of columns, since a whole one would not fit in
registers. The rows' scales have been applied, but not the weights'. Its `window` is the tile's
first row, the end of the expert's rows, the ranges of a strip's rows and columns, and the width at
which columns end, or None if no tile crosses that. Epilogues take their ranges from the window so
that a Gluon kernel, which must give each range a layout, can share them.
"""

import triton
import triton.language as tl

from .arithmetic import narrow, store
from .curves import up_factor, value_and_backward
from .quantization import store_quantized_block


@triton.jit
def _strip(window, row_length, column):
    """Addresses the strip that begins at `column` of a row-major matrix. Returns the offset of its
    first element, each element's offset from there, and the mask of those in bounds."""
    top, last, rows, within, edge = window
    mask = (rows < (last - top).to(tl.int32))[:, None]
    if edge is not None:
        mask &= (column + within < edge)[None, :]
    return top * row_length + column, rows[:, None] * row_length + within[None, :], mask


@triton.jit
def _store_strip(out, values, window, row_length, column):
    start, places, mask = _strip(window, row_length, column)
    store(out + start + places, values, mask)


@triton.jit
def _load_strip(source, window, row_length, column):
    start, places, mask = _strip(window, row_length, column)
    return tl.load(source + start + places, mask, 0.0).to(tl.float32)


@triton.jit
def _per_column(source, window, column):
    within, edge = window[3:]
    if edge is None:
        values = tl.load(source + column + within)
    else:
        values = tl.load(source + column + within, column + within < edge, 0.0)
    return values.to(tl.float32)[None, :]


@triton.jit
def _row_ids(window):
    ids = window[0] + window[2]
    return ids, ids < window[1]


@triton.jit
def store_product(
    strips, window, expert, across, weight_scales, width, arguments,
    CURVE: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    for i in tl.static_range(len(strips)):
        strip, column = strips[i], (across * len(strips) + i) * strips[0].shape[1]
        if weight_scales is not None:
            strip *= _per_column(weight_scales + expert * width, window, column)
        _store_strip(arguments[0], strip, window, width, column)


@triton.jit
def _finish_z(sums, scales, bias, first_output, term, z, window, outputs, shift, unit):
    """Scales a strip of sums, adds the bias and the adapter's term, and saves it in z if that is
    given. `shift` is the projection's first column: 0 for gate, and `width` for up."""
    if scales is not None:
        sums *= _per_column(scales + first_output + shift, window, unit)
    if bias is not None:
        sums += _per_column(bias + first_output + shift, window, unit)
    if term is not None:
        sums += _load_strip(term + shift, window, outputs, unit)
    if z is not None:
        _store_strip(z + shift, sums, window, outputs, unit)
    return sums


@triton.jit
def _side_by_side(strips):
    if len(strips) == 1:
        return strips[0]
    else:
        HALF: tl.constexpr = len(strips) // 2
        left, right = _side_by_side(strips[:HALF]), _side_by_side(strips[HALF:])
        return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def activate(
    strips, window, expert, across, weight_scales, width, arguments,
    CURVE: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    """A gated tile has gate columns in its left half, and their up columns in its right. Given
    `hidden_scales`, the tile holds whole rows of `hidden`, and they are written in int8."""
    bias, term, probs, hidden, hidden_scales, signs, norms, z, clamp, offset = arguments
    COUNT: tl.constexpr = len(strips) // 2 if GATED else len(strips)
    outputs = 2 * width if GATED else width
    ids, is_live = _row_ids(window)
    prob = tl.load(probs + ids, is_live, 0.0).to(tl.float32)[:, None]
    held = ()
    for i in tl.static_range(COUNT):
        unit, first_output = (across * COUNT + i) * strips[0].shape[1], expert * outputs
        gate = _finish_z(
            strips[i], weight_scales, bias, first_output, term, z, window, outputs, 0, unit
        )
        value, _ = value_and_backward(gate, gate, clamp, CURVE)
        if GATED:
            up = _finish_z(
                strips[i + COUNT], weight_scales, bias, first_output, term, z, window, outputs,
                width, unit,
            )  # fmt: skip
            value *= up_factor(up, clamp, offset)
        if hidden_scales is None:
            _store_strip(hidden, value * prob, window, width, unit)
        else:
            held += (narrow(value * prob, tl.bfloat16),)  # type: ignore[assignment]
    if hidden_scales is not None:
        rows = _side_by_side(held)
        store_quantized_block(hidden, hidden_scales, ids, is_live, rows, signs, norms)


@triton.jit
def _through_activation(
    incoming, prob, z, dz, hidden, window, unit, width, clamp, offset,
    CURVE: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    """Writes a strip of dz and of prob * activation(z). Returns the strip's terms of dprobs."""
    z_width = 2 * width if GATED else width
    gate, gradient = _load_strip(z, window, z_width, unit), incoming * prob
    if GATED:
        up = _load_strip(z + width, window, z_width, unit)
        factor = up_factor(up, clamp, offset)
        value, dgate = value_and_backward(gate, gradient * factor, clamp, CURVE)
        dup = gradient * value
        if clamp is not None:
            dup = tl.where(tl.abs(up) > clamp, 0.0, dup)
        _store_strip(dz + width, dup, window, z_width, unit)
        value *= factor
    else:
        value, dgate = value_and_backward(gate, gradient, clamp, CURVE)
    _store_strip(dz, dgate, window, z_width, unit)
    _store_strip(hidden, value * prob, window, width, unit)
    within, edge = window[3:]
    terms = incoming * value
    return terms if edge is None else tl.where((unit + within < edge)[None, :], terms, 0.0)


@triton.jit
def activate_backward(
    strips, window, expert, across, weight_scales, width, arguments,
    CURVE: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    """Each tile writes its own part of dprobs, so that no atomic decides the order of the sum."""
    term, probs, z, dz, hidden, dprobs_by_tile, clamp, offset = arguments
    COLUMNS: tl.constexpr = len(strips) * strips[0].shape[1]
    ids, is_live = _row_ids(window)
    prob = tl.load(probs + ids, is_live, 0.0).to(tl.float32)[:, None]
    for i in tl.static_range(len(strips)):
        incoming, unit = strips[i], across * COLUMNS + i * strips[0].shape[1]
        if weight_scales is not None:
            incoming *= _per_column(weight_scales + expert * width, window, unit)
        if term is not None:
            incoming += _load_strip(term, window, width, unit)
        terms = _through_activation(
            incoming, prob, z, dz, hidden, window, unit, width, clamp, offset, CURVE, GATED
        )
        if i == 0:
            share = tl.sum(terms, 1)
        else:
            share += tl.sum(terms, 1)
    tl.store(dprobs_by_tile + ids * ((width + COLUMNS - 1) // COLUMNS) + across, share, is_live)
