"""Granite under int8 against fp32: its predictions, and short fine-tunes. Fails if it strays."""

import argparse
import calendar
import inspect
import shlex
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from finetune import GRANITE
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from moe_layer.integrations.transformers import register_experts

from .accuracy import EXAMPLES, INT8_PRECISIONS, Run, draw_curves, run_example
from .measure import conditions

TOKENS_EACH = 512
KL_LIMIT, LOSS_LIMIT = 0.008, 0.01
# Adapters leave the experts frozen, so only the second recipe has int8 weight gradients.
RECIPES = {"lora": "--method lora", "full": "--method full --layers 6"}


def mixed_text() -> dict[str, str]:
    return {
        "manual": topics["objects"],
        "code": inspect.getsource(shlex),
        "licence": (Path(__file__).parents[1] / "LICENSE").read_text(),
        "table": calendar.calendar(2031),
        "reference": topics["formatstrings"],
    }


@torch.no_grad()
def log_probabilities(model: Any, implementation: str, windows: Tensor) -> Tensor:
    model.set_experts_implementation(implementation)
    return torch.cat([model(w[None, :-1]).logits[0].log_softmax(1) for w in windows])


def predictions_hold() -> bool:
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    texts = mixed_text()
    windows = torch.tensor([tokenizer(t).input_ids[: TOKENS_EACH + 1] for t in texts.values()])
    targets = windows[:, 1:].flatten()
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    exact = log_probabilities(model, "grouped_mm", windows)
    exact_loss = float(F.nll_loss(exact, targets))
    print(f"{len(targets)} tokens; KL from fp32 in all, then for {', '.join(texts)}")
    print(f"{'fp32':24}loss {exact_loss:.4f}", flush=True)

    def row(label: str, implementation: str) -> bool:
        got = log_probabilities(model, implementation, windows)
        loss = float(F.nll_loss(got, targets))
        kl = F.kl_div(got, exact, reduction="none", log_target=True).sum(1).view(len(texts), -1)
        each = " ".join(f"{value:.4f}" for value in kl.mean(1))
        change = loss / exact_loss - 1
        print(f"{label:24}loss {loss:.4f} ({change:+.2%})  KL {kl.mean():.4f}  {each}", flush=True)
        return float(kl.mean()) <= KL_LIMIT and abs(change) <= LOSS_LIMIT

    register_experts("unrotated", rotate=False)
    row("int8 without rotation", "unrotated")
    return row("int8", "moe_layer")


def fine_tune(recipe: str, precision: str, steps: int, out: Path) -> Run:
    options = f"{RECIPES[recipe]} --precision {precision} --steps {steps} --dtype float32 --no-save"
    metrics = out / f"{recipe}-{precision}.jsonl"
    command = [sys.executable, str(EXAMPLES / "finetune.py"), *options.split()]
    return run_example([*command, "--metrics", metrics], metrics, echo=True)


def fine_tunes_hold(steps: int, out: Path) -> bool:
    figure, changes = Figure(figsize=(10, 6), layout="constrained"), []
    for recipe, axes in zip(RECIPES, figure.subplots(len(RECIPES), 2), strict=True):
        runs = {p: fine_tune(recipe, p, steps, out) for p in ("float", *INT8_PRECISIONS)}
        for precision in INT8_PRECISIONS:
            changes.append(runs[precision].validation_loss / runs["float"].validation_loss - 1)
            print(f"{recipe}: {precision}'s validation loss is {changes[-1]:+.2%} from float's")
        losses = {precision: run.losses[None] for precision, run in runs.items()}
        draw_curves(axes, f"Granite, {RECIPES[recipe]}", losses)
    figure.savefig(out / "curves.png", dpi=90)
    print(f"wrote {out / 'curves.png'}")
    return max(map(abs, changes)) <= LOSS_LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="of a fine-tune; 0 leaves them out")
    parser.add_argument("--out", type=Path, default=Path("runs/quality"), help="the chart's folder")
    args = parser.parse_args()
    disable_progress_bar()
    print(conditions())
    holds = [predictions_hold(), not args.steps or fine_tunes_hold(args.steps, args.out)]
    if not all(holds):
        sys.exit(f"int8 is beyond KL {KL_LIMIT}, or {LOSS_LIMIT:.0%} of a loss")


if __name__ == "__main__":
    main()
