"""A step of the layer on one GPU, beside `torch._grouped_mm` and transformers, both in bf16.

    python -m benchmarks.gpu [--shapes qwen3 ...] [--tokens N]

Every candidate's results are checked, against a float32 loop, in the run that times it.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer import MoEConfig, MoELayer
from moe_layer.kernels import Precision
from moe_layer.kernels.backends import why_not

from .workload import Shape

SHAPES = {
    "qwen3": Shape(32768, 2048, 768, 128, 8),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
    "deepseek-v3": Shape(8192, 7168, 2048, 256, 8),
    "tiny": Shape(48, 64, 32, 4, 2),  # to try this script
}
_ERROR_LIMIT = 0.035
_INT8_FULL_ERROR_LIMIT = 0.05  # as in the tests
_CHECKED_TOKENS = 256
_BYTES_PER_WEIGHT = 6  # itself, its gradient, an int8 copy, and room for activations

Forward = Callable[[Tensor], Tensor]


def _route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    best, ids = logits.float().topk(top_k)
    return ids, best.softmax(1)


def _swiglu(z: Tensor) -> Tensor:
    gate, up = z.chunk(2, -1)
    return F.silu(gate) * up


def with_grouped_mm(layer: MoELayer, x: Tensor) -> Tensor:
    experts, top_k = layer.experts, layer.config.top_k
    ids, probs = _route(F.linear(x, layer.router.weight), top_k)
    sorted_ids, order = ids.flatten().sort()
    every = torch.arange(layer.config.num_experts, device=x.device)
    ends = torch.searchsorted(sorted_ids, every, right=True).int()
    z = torch._grouped_mm(x[order // top_k], experts.gate_up_proj.mT, ends)
    hidden = _swiglu(z) * probs.flatten()[order, None].to(x.dtype)
    rows = torch._grouped_mm(hidden, experts.down_proj.mT, ends)
    return rows[order.argsort()].unflatten(0, (-1, top_k)).sum(1)


def with_transformers(layer: MoELayer) -> Forward:
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    config = qwen.Qwen3MoeConfig(
        hidden_size=layer.config.hidden_size,
        moe_intermediate_size=layer.config.expert_size,
        num_experts=layer.config.num_experts,
        num_experts_per_tok=layer.config.top_k,
        norm_topk_prob=True,
        experts_implementation="grouped_mm",
    )
    with torch.device("meta"):
        block = qwen.Qwen3MoeSparseMoeBlock(config)
    block.gate.weight = layer.router.weight
    block.experts.gate_up_proj = layer.experts.gate_up_proj
    block.experts.down_proj = layer.experts.down_proj
    return lambda x: block(x[None])[0]


def _twin(layer: MoELayer, precision: Precision) -> MoELayer:
    """With the same parameters."""
    twin = MoELayer(replace(layer.config, precision=precision), None, "meta", torch.bfloat16)
    twin.load_state_dict(layer.state_dict(keep_vars=True), assign=True)
    return twin


def _wanted(layer: MoELayer, x: Tensor, dy: Tensor) -> list[Tensor]:
    """In float32: y and dx of the first tokens, and both gradients of the last expert."""
    x, last = x.detach().float().requires_grad_(), layer.config.num_experts - 1
    ids, probs = _route(F.linear(x, layer.router.weight.detach().float()), layer.config.top_k)
    y, dx = torch.zeros_like(x), torch.zeros_like(x)
    for expert in range(last + 1):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        stacks = layer.experts.gate_up_proj, layer.experts.down_proj
        gate_up, down = (stack[expert].detach().float().requires_grad_() for stack in stacks)
        out = F.linear(_swiglu(F.linear(x[tokens], gate_up)), down) * probs[tokens, slots, None]
        leaves = [x, gate_up, down]
        term, *dweights = torch.autograd.grad(out, leaves, dy[tokens].float(), retain_graph=True)
        y[tokens] += out.detach()
        dx += term
    return [y[:_CHECKED_TOKENS].clone(), dx[:_CHECKED_TOKENS].clone(), *dweights]


def _error(layer: MoELayer, got: list[Tensor], wanted: list[Tensor], is_peer: bool) -> float:
    """The worst relative L2 error. A peer's bf16 logits send a few tokens to other experts, so a
    peer is judged by its median token."""
    got = [tensor[:_CHECKED_TOKENS] for tensor in got]
    if is_peer:
        pairs = zip(got, wanted, strict=False)
        errors = [((a - b).norm(dim=1) / b.norm(dim=1)).median() for a, b in pairs]
    else:
        got += [p.grad[-1] for p in layer.experts.parameters() if p.grad is not None]
        errors = [(a - b).norm() / b.norm() for a, b in zip(got, wanted, strict=True)]
    return float(torch.stack(errors).max())


def _seconds(function: Callable[[], object], device: torch.device, rounds: int) -> float:
    """The median, after a round of warming up."""
    times = []
    for _ in range(rounds + 1):
        torch.get_device_module(device).synchronize(device)
        started = time.perf_counter()
        function()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def _fitting(shape: Shape, device: torch.device) -> Shape:
    """With as many of the experts as memory holds."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else float("inf")
    while 3 * shape.hidden_size * shape.expert_size * shape.num_experts * _BYTES_PER_WEIGHT > free:
        if shape.num_experts < 2 * shape.top_k:
            break
        shape = shape._replace(num_experts=shape.num_experts // 2)
    return shape


def compare(name: str, shape: Shape, device: torch.device, rounds: int) -> bool:
    """Prints a line for each candidate. Returns whether all that ran were right."""
    print(f"\n{name}: {shape}")
    layer = MoELayer(MoEConfig(*shape[1:], backend="triton"), None, "meta", torch.bfloat16)
    layer.to_empty(device=device)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    x, dy = torch.randn(2, shape.tokens, shape.hidden_size, device=device).bfloat16()
    wanted = _wanted(layer, x, dy)
    operations = 18 * shape.tokens * shape.top_k * shape.hidden_size * shape.expert_size

    def step(forward: Forward) -> list[Tensor]:
        layer.zero_grad()
        leaf = x.detach().requires_grad_()
        y = forward(leaf)
        y.backward(dy)
        assert leaf.grad is not None
        return [y.detach(), leaf.grad]

    builders: dict[str, Callable[[], Forward]] = {
        "moe_layer int8": lambda: layer,
        "moe_layer int8_full": lambda: _twin(layer, "int8_full"),
        "moe_layer bf16": lambda: _twin(layer, "float"),
        "torch._grouped_mm": lambda: partial(with_grouped_mm, layer),
        "transformers": lambda: with_transformers(layer),
    }
    all_right = True
    for label, build in builders.items():
        is_peer = not label.startswith("moe_layer")
        try:
            forward = build()
            error = _error(layer, step(forward), wanted, is_peer)
            whole = _seconds(partial(step, forward), device, rounds)
            first = _seconds(partial(forward, x), device, rounds)
        except (ImportError, RuntimeError) as obstacle:
            if not is_peer:
                raise
            print(f"  {label:19} did not run: {str(obstacle).splitlines()[0]}")
            continue
        is_right = error < (_INT8_FULL_ERROR_LIMIT if "int8_full" in label else _ERROR_LIMIT)
        all_right &= is_right
        print(
            f"  {label:19} forward {first * 1e3:8.2f} ms, step {whole * 1e3:8.2f} ms, "
            f"{operations / whole / 1e12:4.0f} TFLOPS, error {error:.1%}",
            "" if is_right else "WRONG",
            flush=True,
        )
    return all_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:3])
    parser.add_argument("--tokens", type=int, help="instead of each shape's own number")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--device", type=torch.device, default="cuda")
    arguments = parser.parse_args()
    device = arguments.device
    if arguments.rounds < 1 or (arguments.tokens is not None and arguments.tokens < 1):
        parser.error("--rounds and --tokens must be at least 1")
    if obstacle := why_not("triton", device):
        parser.error(f"the Triton back end cannot run: {obstacle}")
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the interpreter"
    print(f"{where}; torch {torch.__version__}, triton {import_module('triton').__version__}")
    torch.manual_seed(0)
    verdicts = []
    for name in arguments.shapes:
        torch.cuda.empty_cache()
        shape = SHAPES[name]._replace(tokens=arguments.tokens or SHAPES[name].tokens)
        fitting = _fitting(shape, device)
        title = name if fitting == shape else f"{name}, with fewer experts to fit in memory"
        verdicts.append(compare(title, fitting, device, arguments.rounds))
    raise SystemExit(0 if all(verdicts) else "some results were wrong")


if __name__ == "__main__":
    main()
