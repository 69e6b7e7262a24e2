"""`int8_errors`: what rounding does to each layer's results, on the tokens of a real step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..engine.weights import ExpertWeights
from ..functional.experts import Call, observers
from ..kernels import PackedWeights, WeightList, Weights, sum_dtype
from ..kernels.repacking import float_matrices
from ..sharding.discovery import experts_in
from ..torch_support import is_recomputing


@contextmanager
def int8_errors(model: nn.Module) -> Iterator[dict[str, dict[str, float]]]:
    """Measures the passes that run inside it, and changes none of their results.

    Each experts module repeats its call twice, on the same tokens, routing and output gradient: in
    its own precision, and in float32 without int8. One whose precision is "float" shows what "int8"
    would do. All ranks enter this together.

    Yields:
        A dict that fills as the passes run. For each experts module, it has the relative L2 errors
        of the "output" and, after backward, of the gradients of "x", "probs" and the weights that
        are trained. Each is over the module's whole group, and the worst of its calls.
    """
    names = {a.module: name for name, a in experts_in(model) if not a.bypassed}
    if not names:
        raise ValueError(
            "int8_errors found no experts: it needs a MoELayer, MoEExperts, a Megatron model from "
            'use_moe_layer, or a transformers model with experts_implementation="moe_layer"'
        )
    report: dict[str, dict[str, float]] = {}

    def measure(call: Call, dy: Tensor | None) -> None:
        worst = report.setdefault(names[call.module], {})
        for name, error in _errors(call, dy).items():
            before = worst.get(name, 0.0)
            worst[name] = before if before != before or before > error else error  # NaN stays

    def observe(call: Call, y: Tensor) -> None:
        if call.module not in names:
            return
        if not is_recomputing():
            measure(call, None)
        if y.grad_fn is not None:
            # Unlike a hook on the tensor, this runs after FSDP has gathered the weights again.
            y.grad_fn.register_prehook(lambda dy: measure(call, dy[0]))

    observers.append(observe)
    try:
        yield report
    finally:
        observers.remove(observe)


def _errors(call: Call, dy: Tensor | None) -> dict[str, float]:
    options = call.shard.options
    rounded = options if options.int8.forward else options._replace(precision="int8")
    got = _repeat(call._replace(shard=call.shard._replace(options=rounded)), dy)
    wide = call._replace(dtype=sum_dtype(call.dtype))
    wanted = _repeat(wide._replace(shard=call.shard._replace(options=options.in_float())), dy)
    norms = torch.stack(
        [torch.stack([(got[name] - t).norm(), t.norm()]) for name, t in wanted.items()]
    )
    squares = call.shard.transport.sum_(norms.square(), "int8 errors")
    distances, sizes = squares.sqrt().unbind(1)
    return dict(zip(wanted, (distances / sizes).where(distances != 0, 0).tolist(), strict=True))


def _repeat(call: Call, dy: Tensor | None) -> dict[str, Tensor]:
    """The output, or the gradients for `dy`. It runs on new leaves, which have no hooks."""
    keeps_packs = call.shard.options.int8.forward

    def as_leaf(weights: Weights | None) -> Weights | None:
        if weights is None or (keeps_packs and isinstance(weights, PackedWeights)):
            return weights
        return _stack(weights).detach().to(call.dtype).requires_grad_(weights.requires_grad)

    weights = ExpertWeights(*map(as_leaf, call.shard.weights))  # type: ignore[arg-type]
    shard = call.shard._replace(weights=weights, count_routes=None, gradient_buffers=None)
    x = call.x.detach().to(call.dtype).requires_grad_()
    probs = call.probs.detach().to(sum_dtype(call.dtype)).requires_grad_()
    # Its own hooks hide the call from a checkpoint around it, which would count its saved tensors.
    with (
        torch.set_grad_enabled(dy is not None),
        torch.autocast(x.device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        y = call.run(shard, x, call.expert_ids, probs)
    if dy is None:
        return {"output": y}
    leaves = {"x": x, "probs": probs} | {name: getattr(weights, name) for name in weights.trained}
    gradients = torch.autograd.grad(y, list(leaves.values()), dy.reshape(y.shape).to(y.dtype))
    return dict(zip(leaves, gradients, strict=True))


def _stack(weights: Weights) -> Tensor:
    """As one floating [L, ...] tensor. Released weights have only their int8 values."""
    if isinstance(weights, PackedWeights):
        source = weights.source
        return torch.stack(list(float_matrices(weights))) if source is None else source
    return torch.stack(list(weights)) if isinstance(weights, WeightList) else weights
