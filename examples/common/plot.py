"""The picture of a training run."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor


def plot_run(path: Path, losses: Sequence[float], validation_loss: float, load: Tensor) -> None:
    """`load` [layers, experts] counts the routes that each expert received."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(range(1, len(losses) + 1), losses, label="training")
    left.plot(len(losses), validation_loss, "o", label="validation")
    left.set(title="Loss", xlabel="step", ylabel="nats per byte")
    left.legend()

    layers, experts = load.shape
    for layer, shares in enumerate((100 * load / load.sum(1, keepdim=True)).tolist()):
        places = [expert + (layer - (layers - 1) / 2) * 0.8 / layers for expert in range(experts)]
        right.bar(places, shares, width=0.8 / layers, label=f"layer {layer}")
    right.axhline(100 / experts, color="black", linestyle=":", label="even")
    right.set(title="Expert load over the run", xlabel="expert", ylabel="% of routes")
    right.margins(y=0.2)
    right.legend(ncols=layers + 1, loc="upper center", fontsize="small")
    figure.savefig(path, dpi=120)
