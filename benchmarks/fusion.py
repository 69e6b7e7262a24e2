"""One core: what each fusion gains in time and memory, for experts and for a dense MLP."""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

import moe_layer
from moe_layer import MoEConfig, MoELayer, comm
from moe_layer.functional import grouped_matmul, moe, token_permute, token_unpermute

from .candidates import DTYPES, usable_peer_dtypes
from .measure import (
    STEP,
    conditions,
    interleave,
    keep_freed_memory,
    median,
    peak_bytes,
    return_freed_memory,
    timed,
)
from .workload import SHAPES, Shape, make_workload

Runs = dict[str, Callable[[], Tensor]]  # the first is the baseline
_STREAMED_LAYERS = 8  # more weights than any cache holds


class Row(NamedTuple):
    milliseconds: float
    speedup: float
    mebibytes: float


def ladder(shape: Shape, dtype: torch.dtype) -> Runs:
    """The experts' forward pass, from a given routing."""
    work = make_workload(shape)
    x, gate_up, down = (tensor.to(dtype) for tensor in (work.x, work.gate_up, work.down))
    logits, ids = (work.x @ work.router.T).topk(shape.top_k)
    probs = logits.softmax(1)
    gate, up = (half.contiguous() for half in gate_up.chunk(2, dim=1))
    experts = MoELayer(MoEConfig(*shape[1:]), device="meta").experts
    experts.load_state_dict({"gate_up_proj": gate_up, "down_proj": down}, assign=True)
    moe_layer.freeze(experts)

    def sorted_rows(run: Callable[[Tensor, list[int]], Tensor]) -> Tensor:
        rows, indices = token_permute(x, ids)
        counts = torch.bincount(ids.flatten(), minlength=shape.num_experts).tolist()
        return token_unpermute(run(rows, counts), indices, probs)

    def separate(rows: Tensor, counts: list[int]) -> Tensor:
        parts = zip(rows.split(counts), gate, up, down, strict=True)
        return torch.cat([(F.silu(r @ g.T) * (r @ u.T)) @ d.T for r, g, u, d in parts if len(r)])

    def grouped(rows: Tensor, counts: list[int]) -> Tensor:
        matmul = partial(grouped_matmul, tokens_per_expert=counts, precision="float")
        return matmul(F.silu(matmul(rows, gate)) * matmul(rows, up), down)

    def merged(rows: Tensor, counts: list[int]) -> Tensor:
        matmul = partial(grouped_matmul, tokens_per_expert=counts, precision="float")
        z_gate, z_up = matmul(rows, gate_up).chunk(2, dim=1)
        return matmul(F.silu(z_gate) * z_up, down)

    return {
        "a matmul per expert and projection": partial(sorted_rows, separate),
        "grouped": partial(sorted_rows, grouped),
        "gate and up merged": partial(sorted_rows, merged),
        "activation fused": partial(moe, x, ids, probs, gate_up, down, precision="float"),
        "int8, packed in each call": partial(moe, x, ids, probs, gate_up, down),
        "int8, frozen": partial(experts, x, ids, probs),
    }


def dense(tokens: int, dtype: torch.dtype, backward: bool) -> Runs:
    shape = SHAPES["coarse"]
    plain = LlamaMLP(
        LlamaConfig(hidden_size=shape.hidden_size, intermediate_size=shape.expert_size)
    ).to(dtype)
    merged = copy.deepcopy(plain)
    assert moe_layer.merge_swiglu(merged).merged
    x = torch.randn(tokens, shape.hidden_size, dtype=dtype, requires_grad=True)

    def run(mlp: nn.Module) -> Tensor:
        with torch.set_grad_enabled(backward):
            y = mlp(x)
        return torch.autograd.grad(y, [x, *mlp.parameters()], x)[0] if backward else y

    return {"unmerged": partial(run, plain), "merge_swiglu": partial(run, merged)}


def streaming(rounds: int) -> None:
    """How fast frozen experts read their weights for one token each, beside a plain sum."""
    shape = SHAPES["decode"]
    layers = [MoELayer(MoEConfig(*shape[1:])).experts for _ in range(_STREAMED_LAYERS)]
    weights = sum(parameter.numel() for layer in layers for parameter in layer.parameters())
    moe_layer.freeze(nn.ModuleList(layers), release=True)
    x, as_many_bytes = torch.randn(1, shape.hidden_size), torch.ones(weights // 4)
    ids, probs = torch.arange(shape.num_experts)[None], torch.ones(1, shape.num_experts)
    runs = {
        "frozen experts": timed(lambda: [layer(x, ids, probs) for layer in layers]),
        "torch.sum": timed(as_many_bytes.sum),
    }
    print(f"\nreading {weights >> 20} MiB")
    for name, seconds in interleave(runs, rounds).items():
        print(f"  {name:36}{weights / median(seconds[:, STEP]) / 1e9:8.1f} GB/s")


def check(runs: Runs) -> None:
    wanted, *others = (run().float() for run in runs.values())
    for name, got in zip(list(runs)[1:], others, strict=True):
        if not (error := float((got - wanted).norm() / wanted.norm())) < 0.035:
            raise AssertionError(f"{name} is off by {error:.1%}")


def draw(path: Path, ladders: dict[str, dict[str, Row]]) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    figure.suptitle(conditions(), fontsize="small")
    for (title, rows), (time, memory) in zip(
        ladders.items(), figure.subplots(len(ladders), 2, sharey=True), strict=True
    ):
        bars = time.barh(list(rows), [row.milliseconds for row in rows.values()])
        time.bar_label(bars, [f"{row.speedup:.2f}x" for row in rows.values()], padding=3)
        bars = memory.barh(list(rows), [row.mebibytes for row in rows.values()], color="C1")
        memory.bar_label(bars, fmt="%.1f", padding=3)
        time.set(title=f"{title}: ms", ylim=(len(rows) - 0.5, -0.5))
        memory.set(title="peak MiB, beside the weights")
        for axes in (time, memory):
            axes.margins(x=0.15)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="the chart's folder")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    return_freed_memory()
    torch.set_num_threads(1)
    comm.init(device="cpu")
    print(conditions())

    usable = usable_peer_dtypes()
    best = next(iter(usable))
    ladders = {
        f"{name}, {best}": ladder(SHAPES[name], DTYPES[best]) for name in ("coarse", "decode")
    }
    cases = [
        (SHAPES["coarse"].tokens, label, backward) for label in usable for backward in (True, False)
    ]
    cases += [(2048, best, True)]
    cases += [(tokens, label, False) for tokens in (SHAPES["decode"].tokens, 1) for label in DTYPES]
    groups = ladders | {
        f"dense MLP, {'step' if backward else 'forward'} of {tokens} tokens, {label}": dense(
            tokens, DTYPES[label], backward
        )
        for tokens, label, backward in cases
    }
    peaks = {title: {n: peak_bytes(r) for n, r in runs.items()} for title, runs in groups.items()}
    keep_freed_memory()
    results: dict[str, dict[str, Row]] = {}
    for title, runs in groups.items():
        check(runs)
        seconds = interleave({name: timed(run) for name, run in runs.items()}, args.rounds)
        baseline = next(iter(seconds.values()))[:, STEP]
        print(f"\n{title}")
        for name, times in seconds.items():
            row = Row(
                1e3 * median(times[:, STEP]),
                median(baseline / times[:, STEP]),
                peaks[title][name] / 2**20,
            )
            results.setdefault(title, {})[name] = row
            print(f"  {name:36}{row[0]:8.1f} ms{row[1]:6.2f}x{row[2]:7.1f} MiB", flush=True)
    streaming(args.rounds)
    draw(args.out / "fusion.png", {title: results[title] for title in ladders})
    print(f"\nwrote {args.out / 'fusion.png'}")


if __name__ == "__main__":
    main()
