"""The picture of a training run."""

from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from moe_layer import LoadStatistics


def plot_run(
    path: Path, losses: Sequence[float], validation_loss: float, loads: Sequence[LoadStatistics]
) -> None:
    """`loads` are those of the layers."""
    figure = Figure(figsize=(14, 3.6), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    left.plot(range(1, len(losses) + 1), losses, label="training")
    left.plot(len(losses), validation_loss, "o", label="validation")
    left.set(title="Loss", xlabel="step", ylabel="nats per byte")
    left.legend()

    by_layer = {f"layer {index}": load.per_expert for index, load in enumerate(loads)}
    _plot_shares(middle, by_layer)
    middle.set(title="Expert load over the run", xlabel="expert")
    _plot_rank_loads(right, loads)
    figure.savefig(path, dpi=120)


def _plot_shares(axes: Axes, counts: dict[str, Tensor]) -> None:
    width = 0.8 / len(counts)
    for index, (label, routes) in enumerate(counts.items()):
        places = torch.arange(len(routes)) + (index - (len(counts) - 1) / 2) * width
        axes.bar(places.tolist(), (100 * routes / routes.sum()).tolist(), width, label=label)
    axes.axhline(100 / len(routes), color="black", linestyle=":", label="even")
    axes.set(ylabel="% of routes")
    axes.margins(y=0.2)
    axes.legend(ncols=len(counts) + 1, loc="upper center", fontsize="small")


def _plot_rank_loads(axes: Axes, loads: Sequence[LoadStatistics]) -> None:
    """Of one layer, since a rank that is busy in one may be idle in the next."""
    index, load = max(enumerate(loads), key=lambda each: int(each[1].per_rank.max()))
    assert load.computed_per_rank is not None
    _plot_shares(axes, {"before lending": load.per_rank, "after": load.computed_per_rank})
    axes.set(title=f"Rank load in layer {index}, the most uneven", xlabel="rank")
    axes.set_xticks(range(0, len(load.per_rank), -(-len(load.per_rank) // 16)))
