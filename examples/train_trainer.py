"""Trains a byte-level Mixture-of-Experts language model with transformers' Trainer.

Start it alone, or with torchrun to shard the experts.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from common import corpus
from common.byte_model import ByteModel
from common.command_line import positive, stop_if_any_failed
from torch import Tensor
from torch.utils.data import Dataset, StackDataset
from transformers import Trainer, TrainingArguments

from moe_layer import MoEConfig, comm
from moe_layer.integrations.transformers.trainer import MoELayerCallback

CONTEXT = 64


class ModelWithLoss(ByteModel):
    """Trainer passes a batch by name, and wants the loss back."""

    def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        logits = super().forward(inputs.long())
        return {"loss": torch.nn.functional.cross_entropy(logits.mT, labels.long())}


def dataset(data: Tensor) -> Dataset[Any]:
    windows = data.unfold(0, CONTEXT + 1, CONTEXT)
    return StackDataset(inputs=windows[:, :-1], labels=windows[:, 1:])  # type: ignore[arg-type]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help=corpus.HELP)
    add("--steps", type=positive, default=200, help="optimizer steps (default: %(default)s)")
    add("--out", type=Path, default=Path("runs/trainer"), metavar="DIR")
    add("--resume", action="store_true", help="continue from the last checkpoint in --out")
    args, world, fault = parser.parse_args(), comm.init(), None
    try:
        text = corpus.load(args.data, CONTEXT + 1)
        torch.manual_seed(0)
        config = MoEConfig(128, 256, 8, top_k=2, balance_loss_coeff=0.01, bias_update_rate=0.001)
        model = ModelWithLoss(config, blocks=2, group=world.expert_group)
        if args.resume and not any(args.out.glob("checkpoint-*")):
            raise ValueError(f"{args.out} has no checkpoint to resume")
    except ValueError as error:
        fault = str(error)
    stop_if_any_failed(fault)

    settings = TrainingArguments(
        str(args.out),
        max_steps=args.steps,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        logging_steps=10,
        save_steps=100,
        use_cpu=world.device.type == "cpu",  # or else Trainer does not see the other CPU ranks
    )
    trainer = Trainer(
        model,
        settings,
        train_dataset=dataset(text.training),
        eval_dataset=dataset(text.validation),
        callbacks=[MoELayerCallback()],
    )
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.save_model()
    loss = trainer.evaluate()["eval_loss"]
    if world.rank == 0:
        print(f"wrote {args.out}\nvalidation loss: {loss:.4f} nats per byte")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
