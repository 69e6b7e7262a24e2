"""The router's choice of experts, and its weights for them. A program holds whole rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..routing import Weighting
from .addresses import dense, dense_or_none
from .launch import Launcher
from .tiles import INTERPRETER

MOST_EXPERTS = 2048
_TAKEN = tl.constexpr(-(2**31))  # below the key of any score
_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _tile(tokens, experts, TOKENS: tl.constexpr, EXPERTS: tl.constexpr):
    """This program's tokens, the experts' ids, and the offsets and mask of their scores."""
    rows = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    columns = tl.arange(0, EXPERTS)[None, :]
    mask = (rows < tokens)[:, None] & (columns < experts)
    return rows, columns, rows[:, None] * experts + columns, mask


@triton.jit(do_not_specialize=["tokens", "top_k"])
def choose_experts(
    scores, ids, tokens, experts, top_k, TOKENS: tl.constexpr, EXPERTS: tl.constexpr
):
    """Scores are compared as integer keys, in which NaN is +Inf and -0 is 0."""
    rows, columns, places, mask = _tile(tokens, experts, TOKENS, EXPERTS)
    bits = tl.load(scores + places, mask, 0.0).to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    keys = tl.where(size > _INFINITY_BITS, _INFINITY_BITS, tl.where(bits < 0, -size, size))
    keys = tl.where(columns < experts, keys, _TAKEN)
    for k in range(top_k):
        is_best = keys == tl.max(keys, 1, keep_dims=True)
        best = tl.min(tl.where(is_best, columns, EXPERTS), 1)
        tl.store(ids + rows * top_k + k, best, rows < tokens)
        keys = tl.where(columns == best[:, None], _TAKEN, keys)


@triton.jit(do_not_specialize=["tokens", "top_k"])
def weigh_experts(
    logits, ids, dprobs, out, tokens, experts, top_k, scale,
    SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr, TOKENS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """Writes the weights [T, K] or, given their gradient, the gradient of the logits [T, E]."""
    rows, columns, places, mask = _tile(tokens, experts, TOKENS, EXPERTS)
    logit = tl.load(logits + places, mask, 0.0)
    # How often each expert is chosen, since a replayed routing may name one twice.
    times = tl.full(logit.shape, 0, tl.float32)
    gradient = tl.full(logit.shape, 0, tl.float32)
    for k in range(top_k):
        is_chosen = columns == tl.load(ids + rows * top_k + k, rows < tokens, 0)[:, None]
        times += is_chosen.to(tl.float32)
        if dprobs is not None:
            dprob = tl.load(dprobs + rows * top_k + k, rows < tokens, 0.0)
            gradient += tl.where(is_chosen, dprob[:, None] * scale, 0.0)
    if not (SIGMOID or RENORMALIZE):
        times = tl.where(mask, 1.0, 0.0)  # the softmax is over all experts

    log_score = logit
    if SIGMOID:
        log_score = tl.where(logit > 0, 0.0, logit) - tl.log(1 + tl.exp(-tl.abs(logit)))
    log_score = tl.where(times > 0, log_score, -float("inf"))
    if RENORMALIZE or not SIGMOID:
        share = tl.exp(log_score - tl.max(log_score, 1, keep_dims=True))
        share /= tl.sum(times * share, 1, keep_dims=True)
        gradient -= times * tl.sum(gradient * share, 1, keep_dims=True)
    else:
        share = tl.exp(log_score)

    if dprobs is None:
        for k in range(top_k):
            is_chosen = columns == tl.load(ids + rows * top_k + k, rows < tokens, 0)[:, None]
            prob = tl.sum(tl.where(is_chosen, share, 0.0), 1) * scale
            tl.store(out + rows * top_k + k, prob, rows < tokens)
    else:
        gradient *= share
        if SIGMOID:
            gradient /= 1 + tl.exp(logit)
        tl.store(out + places, tl.where(times > 0, gradient, 0.0), mask)


def takes(scores_TE: Tensor) -> bool:
    return scores_TE.dtype == torch.float32 and scores_TE.shape[1] <= MOST_EXPERTS


def _shape(launch: Launcher, scores_TE: Tensor) -> tuple[tuple[int], dict[str, int]]:
    """The grid, and a tile that does not depend on the number of tokens."""
    columns = max(8, triton.next_power_of_2(scores_TE.shape[1]))
    rows = 128 if launch.architecture == INTERPRETER else max(1, 1024 // columns)
    return (triton.cdiv(len(scores_TE), rows),), {"TOKENS": rows, "EXPERTS": columns}


def top_k(launch: Launcher, scores_TE: Tensor, k: int) -> Tensor:
    ids, (grid, tile) = (
        launch.empty(len(scores_TE), k, dtype=torch.int64),
        _shape(launch, scores_TE),
    )
    launch(choose_experts, grid, dense(scores_TE), ids, *scores_TE.shape, k, **tile)
    return ids


def routing_weights(
    launch: Launcher,
    logits_TE: Tensor,
    ids_TK: Tensor,
    weighting: Weighting,
    dprobs_TK: Tensor | None,
) -> Tensor:
    out = launch.empty(*(ids_TK if dprobs_TK is None else logits_TE).shape, dtype=torch.float32)
    grid, tile = _shape(launch, logits_TE)
    launch(
        weigh_experts, grid, dense(logits_TE), dense(ids_TK), dense_or_none(dprobs_TK), out,
        *logits_TE.shape, ids_TK.shape[1], float(weighting.scale),
        SIGMOID=weighting.score == "sigmoid", RENORMALIZE=weighting.renormalize, **tile,
    )  # fmt: skip
    return out
