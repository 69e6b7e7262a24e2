"""The whole of Granite 3.1 1B-A400M with our experts, against transformers' default ones."""

import argparse
import gc
from collections.abc import Callable, Mapping
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from finetune import GRANITE
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import moe_layer
from moe_layer import comm

from .candidates import DTYPES, usable_peer_dtypes
from .measure import STEP, conditions, interleave, median, timed

TOKENS, NEW_TOKENS, LORA_RANK = 512, 32, 8
OURS, THEIRS = "moe_layer", "auto"
Runs = Mapping[
    tuple[str, str], Callable[[], Tensor]
]  # by implementation and dtype; each gives a loss


def load(dtype: torch.dtype, implementation: str = OURS) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=dtype, experts_implementation=implementation
    )


def with_each_implementation(models: Mapping[str, Any], run: Callable[[Any], Tensor]) -> Runs:
    def switched(model: Any, implementation: str) -> Callable[[], Tensor]:
        def call() -> Tensor:
            model.set_experts_implementation(implementation)
            return run(model)

        return call

    return {
        (i, label): switched(model, i) for label, model in models.items() for i in (THEIRS, OURS)
    }


def compare(title: str, runs: Runs, rounds: int) -> None:
    """Our better dtype against theirs. The first call of each is checked."""
    losses = {key: run().item() for key, run in runs.items()}
    wanted = losses[THEIRS, "fp32" if (THEIRS, "fp32") in losses else "bf16"]
    for key, loss in losses.items():
        if not abs(loss / wanted - 1) < 0.03:
            raise AssertionError(f"{title}: the loss of {key} is off: {losses}")
    seconds = {
        k: s[:, STEP] for k, s in interleave({k: timed(r) for k, r in runs.items()}, rounds).items()
    }
    theirs, ours = (
        min((s for (i, _), s in seconds.items() if i == side), key=median)
        for side in (THEIRS, OURS)
    )
    ratios = theirs / ours
    print(
        f"\n{title}: {median(ratios):.2f}x (rounds from {ratios.min():.2f} to {ratios.max():.2f})"
    )
    for (implementation, label), times in seconds.items():
        loss = losses[implementation, label]
        print(f"  {implementation:10}{label:5}{median(times):7.2f} s  loss {loss:.4f}", flush=True)


@torch.no_grad()
def inference(text: Tensor, usable: Mapping[str, torch.dtype], rounds: int) -> None:
    """bf16 halves the bytes that generation reads, so there it is tried even where it is slow."""
    models = {label: load(dtype) for label, dtype in DTYPES.items()}
    for model in models.values():
        moe_layer.freeze(model)

    def prefill(model: Any) -> Tensor:
        """With every token's logits, which is the most work outside the experts."""
        return model(text, labels=text).loss

    def generate(model: Any) -> Tensor:
        """A token at a time with a cache, as `generate` does, but all candidates get the same."""
        cache, nats = None, []
        for at in range(NEW_TOKENS):
            out = model(text[:, at : at + 1], cache=cache, use_cache=True)
            cache = out.cache
            nats.append(-out.logits[0, 0].float().log_softmax(0)[text[0, at + 1]])
        return torch.stack(nats).mean()

    runs = with_each_implementation({label: models[label] for label in usable}, prefill)
    compare(f"prefill of {TOKENS} tokens", runs, rounds)
    compare(
        f"generation of {NEW_TOKENS} tokens", with_each_implementation(models, generate), rounds
    )


def stepper(optimizer: torch.optim.Optimizer, batch: Tensor) -> Callable[[Any], Tensor]:
    def step(model: Any) -> Tensor:
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def full_step(batch: Tensor, usable: Mapping[str, torch.dtype], rounds: int) -> None:
    """With SGD, since Adam's state in fp32 would take 11 GB more."""
    runs: dict[Any, Any] = {}
    for label, dtype in usable.items():
        model = load(dtype).train()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-9, fused=True)
        runs |= with_each_implementation({label: model}, stepper(optimizer, batch))
    compare(f"a step on {TOKENS} tokens, all weights", runs, rounds)


def lora_runs(batch: Tensor, label: str, dtype: torch.dtype) -> dict[Any, Any]:
    """transformers has no adapters of its own, so its experts get PEFT's."""
    ours = load(dtype).requires_grad_(False)
    moe_layer.freeze(ours)
    moe_layer.add_lora(ours, LORA_RANK)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(r=LORA_RANK, target_modules=[], target_parameters=targets)
    runs = {}
    for name, model in ((THEIRS, get_peft_model(load(dtype, THEIRS), config)), (OURS, ours)):
        trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
        step = stepper(torch.optim.AdamW(trained, lr=1e-9, fused=True), batch)
        runs[name, label] = partial(step, model)
    return runs


def lora_step(batch: Tensor, usable: Mapping[str, torch.dtype], rounds: int) -> None:
    """One dtype at a time, since all four models would need over 23 GB."""
    for label, dtype in usable.items():
        compare(f"a step on {TOKENS} tokens, LoRA", lora_runs(batch, label, dtype), rounds)
        gc.collect()


PARTS = {"inference": inference, "full": full_step, "lora": lora_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    disable_progress_bar()
    comm.init(device="cpu")
    print(f"{conditions()}; {torch.get_num_threads()} threads")
    ids = AutoTokenizer.from_pretrained(GRANITE)(topics["objects"]).input_ids
    usable = usable_peer_dtypes()
    for part in args.parts:
        PARTS[part](torch.tensor([ids[:TOKENS]]), usable, args.rounds)
        gc.collect()


if __name__ == "__main__":
    main()
