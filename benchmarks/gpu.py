"""A step of the layer on one GPU, beside `torch._grouped_mm` and transformers, both in bf16.

    python -m benchmarks.gpu [--shapes qwen3 ...] [--candidates int8 ...] [--tokens N]

Every candidate's results are checked, against a float32 loop, in the run that times it. One that
fails is reported, and the others still run.
"""

import argparse
import faulthandler
import multiprocessing
import statistics
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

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
_LISTED_KERNELS = 10
_BYTES_PER_WEIGHT = 6  # itself, its gradient, an int8 copy, and room for activations

Forward = Callable[[Tensor], Tensor]


def _route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    best, ids = logits.float().topk(top_k)
    return ids, best.softmax(1)


def _swiglu(z: Tensor) -> Tensor:
    gate, up = z.chunk(2, -1)
    return F.silu(gate) * up


class _Linear(torch.autograd.Function):
    """A linear map, given with its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Forward, transpose: Forward) -> Tensor:
        ctx.transpose = transpose
        return function(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(dy), None, None


def with_grouped_mm(layer: MoELayer, x: Tensor) -> Tensor:
    """Rows move by gathers in both directions. Indexing's own backward would sort and scatter."""
    experts, top_k = layer.experts, layer.config.top_k
    ids, probs = _route(F.linear(x, layer.router.weight), top_k)
    sorted_ids, order = ids.flatten().sort()
    every = torch.arange(layer.config.num_experts, device=x.device)
    ends = torch.searchsorted(sorted_ids, every, right=True).int()
    tokens = order // top_k
    slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))

    def spread(x: Tensor) -> Tensor:
        return x.index_select(0, tokens)

    def collect(rows: Tensor) -> Tensor:
        return rows.index_select(0, slots).unflatten(0, (-1, top_k)).sum(1)

    z = torch._grouped_mm(_Linear.apply(x, spread, collect), experts.gate_up_proj.mT, ends)
    hidden = _swiglu(z) * probs.flatten().gather(0, order)[:, None].to(x.dtype)
    return _Linear.apply(torch._grouped_mm(hidden, experts.down_proj.mT, ends), collect, spread)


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


class Candidate(NamedTuple):
    label: str
    build: Callable[[MoELayer], Forward]
    is_peer: bool = False
    limit: float = _ERROR_LIMIT


CANDIDATES = {
    "int8": Candidate("moe_layer int8", lambda layer: layer),
    "int8_full": Candidate(
        "moe_layer int8_full", partial(_twin, precision="int8_full"), limit=_INT8_FULL_ERROR_LIMIT
    ),
    "bf16": Candidate("moe_layer bf16", partial(_twin, precision="float")),
    "grouped_mm": Candidate("torch._grouped_mm", lambda it: partial(with_grouped_mm, it), True),
    "transformers": Candidate("transformers", with_transformers, True),
}


def _wanted(layer: MoELayer, x: Tensor, dy: Tensor) -> list[Tensor]:
    """In float32: y and dx of the first tokens, and the router's and last expert's gradients."""
    x, last = x.detach().float().requires_grad_(), layer.config.num_experts - 1
    router = layer.router.weight.detach().float().requires_grad_()
    ids, probs = _route(F.linear(x, router), layer.config.top_k)
    y, dx, drouter = map(torch.zeros_like, (x, x, router))
    for expert in range(last + 1):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        stacks = layer.experts.gate_up_proj, layer.experts.down_proj
        gate_up, down = (stack[expert].detach().float().requires_grad_() for stack in stacks)
        out = F.linear(_swiglu(F.linear(x[tokens], gate_up)), down) * probs[tokens, slots, None]
        leaves = [x, router, gate_up, down]
        terms = torch.autograd.grad(out, leaves, dy[tokens].float(), retain_graph=True)
        y[tokens] += out.detach()
        dx += terms[0]
        drouter += terms[1]
    return [y[:_CHECKED_TOKENS].clone(), dx[:_CHECKED_TOKENS].clone(), drouter, *terms[2:]]


def _error(layer: MoELayer, got: list[Tensor], wanted: list[Tensor], is_peer: bool) -> float:
    """The worst relative L2 error. A peer's bf16 logits send a few tokens to other experts, so a
    peer is judged by its median token."""
    got = [tensor[:_CHECKED_TOKENS] for tensor in got]
    if is_peer:
        pairs = zip(got, wanted, strict=False)
        errors = [((a - b).norm(dim=1) / b.norm(dim=1)).median() for a, b in pairs]
    else:
        got += [p.grad for p in layer.router.parameters() if p.grad is not None]
        got += [p.grad[-1] for p in layer.experts.parameters() if p.grad is not None]
        errors = [(a - b).norm() / b.norm() for a, b in zip(got, wanted, strict=True)]
    return float(torch.stack(errors).max())


def seconds(function: Callable[[], object], device: torch.device, rounds: int) -> float:
    """The median, after a round of warming up."""
    times = []
    for _ in range(rounds + 1):
        torch.get_device_module(device).synchronize(device)
        started = time.perf_counter()
        function()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def fitting(shape: Shape, device: torch.device) -> Shape:
    """With as many of the experts as memory holds."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else float("inf")
    while 3 * shape.hidden_size * shape.expert_size * shape.num_experts * _BYTES_PER_WEIGHT > free:
        if shape.num_experts < 2 * shape.top_k:
            break
        shape = shape._replace(num_experts=shape.num_experts // 2)
    return shape


@cache
def _workload(shape: Shape, device: torch.device) -> tuple[MoELayer, Tensor, Tensor, list[Tensor]]:
    """The layer, x, dy and the right results. Every process makes the same."""
    torch.manual_seed(0)
    layer = MoELayer(MoEConfig(*shape[1:], backend="triton"), None, "meta", torch.bfloat16)
    layer.to_empty(device=device)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    x, dy = torch.randn(2, shape.tokens, shape.hidden_size, device=device).bfloat16()
    return layer, x, dy, _wanted(layer, x, dy)


def measure(name: str, shape: Shape, device: torch.device, rounds: int) -> bool:
    """Prints a candidate's times. Returns whether its results were right."""
    candidate, (layer, x, dy, wanted) = CANDIDATES[name], _workload(shape, device)
    forward = candidate.build(layer)

    def step() -> list[Tensor]:
        layer.zero_grad()
        leaf = x.detach().requires_grad_()
        y = forward(leaf)
        y.backward(dy)
        assert leaf.grad is not None
        return [y.detach(), leaf.grad]

    error = _error(layer, step(), wanted, candidate.is_peer)
    whole, first = (seconds(timed, device, rounds) for timed in (step, partial(forward, x)))
    operations = 18 * shape.tokens * shape.top_k * shape.hidden_size * shape.expert_size
    print(
        f"  {candidate.label:19} forward {first * 1e3:8.2f} ms, step {whole * 1e3:8.2f} ms, "
        f"{operations / whole / 1e12:4.0f} TFLOPS, error {error:.1%}",
        "" if error < candidate.limit else "WRONG",
        flush=True,
    )
    return error < candidate.limit


@contextmanager
def _listing_kernels(title: str, device: torch.device) -> Iterator[None]:
    """Prints the longest kernels by name. On a CPU these are torch's outermost operators."""
    kind, synchronize = device.type.upper(), torch.get_device_module(device).synchronize
    synchronize(device)
    with profile(activities=[getattr(ProfilerActivity, kind)]) as profiler:
        yield
        synchronize(device)
    times = defaultdict(list)
    for event in profiler.events() or ():
        if event.device_type.name == kind and event.cpu_parent is None:
            times[event.name].append(event.time_range.elapsed_us() / 1e3)
    rows = sorted(((sum(each), len(each), name) for name, each in times.items()), reverse=True)
    total, launches = sum(map(sum, times.values())), sum(map(len, times.values()))
    summary = f"{total:.2f} ms in {launches} launches" if rows else "the profiler saw no kernel"
    print(f"  {title}: {summary}", flush=True)
    for milliseconds, count, name in rows[:_LISTED_KERNELS]:
        short = name.removeprefix("void ").replace("at::native::", "")[:70]
        print(f"    {milliseconds:8.3f} ms {count:4} x {short}", flush=True)


def list_kernels(name: str, shape: Shape, device: torch.device) -> None:
    """Of one step, after one that warms up."""
    candidate, (layer, x, dy, _) = CANDIDATES[name], _workload(shape, device)
    forward = candidate.build(layer)
    layer.zero_grad()
    forward(x.detach().requires_grad_()).backward(dy)
    layer.zero_grad()
    with _listing_kernels(f"{candidate.label}, forward", device):
        y = forward(x.detach().requires_grad_())
    with _listing_kernels(f"{candidate.label}, backward", device):
        y.backward(dy)


def _within(seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """A call that crashes or takes longer says where it was, and ends its process."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        return function(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Worker:
    """Makes calls in another process, and after a failure in a new one: a kernel's fault spoils
    the CUDA context for good."""

    def __init__(self, seconds_per_call: float) -> None:
        self._seconds = seconds_per_call
        self._pool: ProcessPoolExecutor | None = None

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(_within, self._seconds, function, *arguments).result()
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def report(label: str, verdict: str, failure: Exception) -> None:
    reason = traceback.format_exception_only(failure)[0].splitlines()[0]
    print(f"  {label:19} {verdict}: {reason}", flush=True)


def compare(
    worker: Worker, names: Sequence[str], shape: Shape, device: torch.device, rounds: int
) -> bool:
    """Returns whether all of our candidates ran, and all that ran were right."""
    passed, timed = True, []
    for name in names:
        candidate = CANDIDATES[name]
        try:
            passed &= worker(measure, name, shape, device, rounds)
            timed.append(name)
        except Exception as failure:
            report(candidate.label, "did not run" if candidate.is_peer else "FAILED", failure)
            if not candidate.is_peer:
                traceback.print_exception(failure.__cause__ or failure)
                passed = False
    # Last, since the profiler can slow a process's later launches.
    for name in timed:
        try:
            worker(list_kernels, name, shape, device)
        except Exception as failure:
            report(CANDIDATES[name].label, "could not be profiled", failure)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:3])
    parser.add_argument("--candidates", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--tokens", type=int, help="instead of each shape's own number")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--timeout", type=int, default=180, help="seconds for each candidate")
    parser.add_argument("--device", type=torch.device, default="cuda")
    arguments = parser.parse_args()
    device = arguments.device
    if any(
        n is not None and n < 1 for n in (arguments.rounds, arguments.tokens, arguments.timeout)
    ):
        parser.error("--rounds, --tokens and --timeout must be at least 1")
    if obstacle := why_not("triton", device):
        parser.error(f"the Triton back end cannot run: {obstacle}")
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the interpreter"
    print(f"{where}; torch {torch.__version__}, triton {import_module('triton').__version__}")
    verdicts = []
    for name in arguments.shapes:
        shape = SHAPES[name]._replace(tokens=arguments.tokens or SHAPES[name].tokens)
        held = fitting(shape, device)
        title = name if held == shape else f"{name}, with fewer experts to fit in memory"
        print(f"\n{title}: {held}", flush=True)
        with closing(Worker(arguments.timeout)) as worker:
            verdicts.append(compare(worker, arguments.candidates, held, device, arguments.rounds))
    raise SystemExit(0 if all(verdicts) else "some candidates failed, or their results were wrong")


if __name__ == "__main__":
    main()
