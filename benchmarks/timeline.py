"""A picture of compute and transfers over one step, from torch.profiler's timestamps."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch.distributed as dist
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch.profiler import ProfilerActivity, profile

from .candidates import Candidate

Spans = dict[str, list[tuple[float, float]]]  # start and length in ms, by kind
_TRANSFER = "transfer"
_KINDS = {
    "moe_layer: forward weight packing": "forward experts",
    "moe_layer: forward experts": "forward experts",
    "moe_layer: backward experts": "input gradients",
    "moe_layer: backward weight gradients": "weight gradients",
    "gloo:recv": _TRANSFER,
    "gloo:send": _TRANSFER,
}
_COLOURS = {
    "forward experts": "#1f77b4",
    "input gradients": "#2ca02c",
    "weight gradients": "#98df8a",
    "waiting": "#d62728",
    _TRANSFER: "#ffbb55",
}


def record(candidates: Mapping[str, Candidate], rounds: int = 7) -> dict[str, Spans]:
    """This rank's shortest step under each candidate: the one least disturbed by the machine's
    other work. All ranks call this together."""
    steps = [{name: _profile(c) for name, c in candidates.items()} for _ in range(rounds)]
    return {n: min((s[n] for s in steps), key=lambda step: step[0])[1] for n in candidates}


def _profile(candidate: Candidate) -> tuple[float, Spans]:
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler:
        dist.barrier()
        _, seconds = candidate.step()
    events = [e for e in profiler.events() if e.name in _KINDS or e.name.endswith(": wait")]
    origin = min(event.time_range.start for event in events)
    spans: Spans = defaultdict(list)
    for event in events:
        start, end = event.time_range.start - origin, event.time_range.end - origin
        spans[_KINDS.get(event.name, "waiting")].append((start / 1e3, (end - start) / 1e3))
    return seconds, spans


def draw(path: Path, title: str, steps: Mapping[str, Spans]) -> None:
    figure = Figure(figsize=(9, 1.3 + 0.6 * len(steps)), layout="constrained")
    axes = figure.subplots()
    for row, spans in enumerate(steps.values()):
        for kind, bars in spans.items():
            lane = (row + 0.1, 0.22) if kind == _TRANSFER else (row - 0.35, 0.42)
            axes.broken_barh(bars, lane, color=_COLOURS[kind], linewidth=0)
    axes.set_yticks(range(len(steps)), steps)
    axes.invert_yaxis()
    axes.set(xlabel="milliseconds", xlim=(0, None))
    axes.set_title(title, fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    patches = [Patch(color=colour, label=kind) for kind, colour in _COLOURS.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=len(patches), frameon=False)
    figure.savefig(path, dpi=110)
