"""Native MoELayers under transformers' Trainer, against a hand-written loop on one process."""

import gc
import os
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support.commands import PYTHON, run
from support.ranks import on_ranks, world
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from moe_layer import MoEConfig, MoELayer, checkpoint, comm, training
from moe_layer.integrations.transformers.trainer import MoELayerCallback

BALANCING = {"balance_loss_coeff": 0.5, "z_loss_coeff": 0.05, "bias_update_rate": 0.02}
OWN_LAYOUT = checkpoint.ExpertLayout(stacked=True, gate_up="concatenated", transposed=False)
# An epoch has five micro-batches on each rank, so its steps take three and two.
BATCH, BATCHES, WINDOW, EPOCHS = 4, 5, 3, 2
RATE, MOMENTUM, MAX_NORM = 0.5, 0.9, 0.2


class Model(nn.Module):
    def __init__(self, group=None, **settings):
        super().__init__()
        torch.manual_seed(0)
        config = MoEConfig(8, 8, 4, 2, precision="float", **settings)
        self.layers = nn.ModuleList(MoELayer(config, group) for _ in range(2))
        self.head = nn.Linear(8, 8)
        self.double()

    def forward(self, x, labels):
        for layer in self.layers:
            x = x + layer(x)
        return {"loss": F.mse_loss(self.head(x), labels).float()}


def samples(ranks):
    generator = torch.Generator().manual_seed(1)
    pairs = torch.randn(ranks * BATCH * BATCHES, 2, 3, 8, generator=generator, dtype=torch.float64)
    return [{"x": x, "labels": labels} for x, labels in pairs]


def by_hand(ranks, max_norm=MAX_NORM, skipped=(), **settings):
    """The weights and each step's norm, from one process that takes every rank's micro-batches."""
    model, norms = Model(**settings), []
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM)
    batches = list(torch.utils.data.DataLoader(samples(ranks), BATCH))
    windows = [batches[: WINDOW * ranks], batches[WINDOW * ranks :]] * EPOCHS
    for step, window in enumerate(windows):
        for batch in window:
            model(**batch)["loss"].backward()
        for parameter in model.parameters():
            parameter.grad /= len(window)
        if step not in skipped:
            norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm or torch.inf)
            optimizer.param_groups[0]["lr"] = RATE * (1 - len(norms) / len(windows))
            norms.append(norm.item())
            optimizer.step()
        optimizer.zero_grad()
        training.update_balancing_bias(model)
    return model.state_dict(), norms


def make_trainer(folder, model, callbacks=(MoELayerCallback,), model_init=None, **options):
    gc.freeze()  # accelerate collects at the start of each run
    rank, size = dist.get_rank(), dist.get_world_size()
    if size > 1:  # as torchrun sets them
        places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        os.environ.update({name: str(value) for name, value in places.items()})
        os.environ["OMP_NUM_THREADS"] = "1"
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": WINDOW,
        "num_train_epochs": EPOCHS,
        "max_grad_norm": MAX_NORM,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "logging_steps": 1,
        "disable_tqdm": True,
    }
    return Trainer(
        model,
        TrainingArguments(folder, **defaults | options),
        train_dataset=samples(size),
        eval_dataset=samples(size),
        callbacks=list(callbacks),
        model_init=model_init,
        optimizer_cls_and_kwargs=(torch.optim.SGD, {"lr": RATE, "momentum": MOMENTUM}),
    )


def assert_weights(model, wanted):
    """Only the loss is in float32."""
    got = checkpoint.export_state_dict(model, OWN_LAYOUT)
    torch.testing.assert_close(got, dict(wanted), rtol=1e-5, atol=1e-6)


def norms_of(trainer):
    return [row["grad_norm"] for row in trainer.state.log_history if "grad_norm" in row]


def use_fp16_scaler(trainer):
    """As accelerate does on a GPU. On a CPU it makes no scaler."""
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 1024, growth_interval=1)
    trainer.accelerator.native_amp = True
    trainer.accelerator.state._mixed_precision = "fp16"


class ByHand(TrainerCallback):
    """What a user may have written."""

    def __init__(self, replica_group):
        self.replica_group = replica_group

    def on_step_begin(self, args, state, control, model, **_):
        training.set_loss_scale(model, 1 / (BATCHES - WINDOW if state.global_step % 2 else WINDOW))

    def on_step_end(self, args, state, control, model, **_):
        training.update_balancing_bias(model, replica_group=self.replica_group)


def check_steps(folder, size):
    wanted, norms = by_hand(size, **BALANCING)
    assert min(norms) > MAX_NORM
    assert wanted["layers.0.router.expert_bias"].any()
    for group in (None, world())[:size]:
        trainer = make_trainer(folder, Model(group, **BALANCING))
        trainer.train()
        assert_weights(trainer.model, wanted)
        assert norms_of(trainer) == pytest.approx(norms, rel=1e-5)
        assert trainer.model.layers[0].router.counters.loss_scale == 1

    trainer = make_trainer(
        folder, None, model_init=lambda: Model(world(), **BALANCING), max_grad_norm=0
    )
    trainer.train()
    wanted, norms = by_hand(size, 0, **BALANCING)
    assert_weights(trainer.model, wanted)
    assert norms_of(trainer) == pytest.approx(norms, rel=1e-5)


def check_guard(folder, size):
    """Each error's neighbour, which Trainer gets right, must train."""

    def plain(group=None, settings=None, callbacks=(), **options):
        model = Model(group, **settings or {})
        if group:
            training.prepare_for_ddp(model)
        return make_trainer(folder, model, callbacks, **options)

    def refused(trainer, fault):
        with pytest.raises(ValueError, match=f"{fault}.*MoELayerCallback"):
            trainer.train()
        return trainer

    for name in ("balance_loss_coeff", "z_loss_coeff"):
        trainer = refused(plain(None, {name: 0.5}), "balance losses unscaled")
        assert_weights(trainer.model, Model().state_dict())
        plain(None, {name: 0.5}, gradient_accumulation_steps=1, max_steps=2).train()
    trainer.add_callback(MoELayerCallback)
    trainer.train()
    assert_weights(trainer.model, by_hand(size, z_loss_coeff=0.5)[0])
    for steps in (1, 4):
        trainer = refused(plain(None, {"bias_update_rate": 0.1}, max_steps=steps), "biases")
        assert trainer.state.global_step == 1
    (trainer := plain(None, {"bias_update_rate": 0.0})).train()
    assert_weights(trainer.model, by_hand(size, bias_update_rate=0.0)[0])
    (trainer := plain(None, BALANCING, [ByHand(world())])).train()
    assert_weights(trainer.model, by_hand(size, **BALANCING)[0])
    if size == 1:
        return

    refused(make_trainer(folder, Model(world()), ()), "would overwrite")
    refused(plain(world()), "would clip")
    refused(plain(world(), max_grad_norm=0, save_strategy="epoch"), "would save only")
    (trainer := plain(world(), max_grad_norm=0)).train()
    assert_weights(trainer.model, by_hand(size, 0)[0])
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="would save only"):
            trainer.save_model()
    trainer = plain(world(), max_steps=1)
    for layer in trainer.model.layers:
        layer.experts.requires_grad_(False)
    trainer.train()


def check_fp16(folder, size):
    """The second step overflows in the last rank's experts alone."""
    trainer = make_trainer(folder, Model(world(), **BALANCING))
    use_fp16_scaler(trainer)
    if dist.get_rank() == size - 1:
        trainer.model.layers[0].experts.down_proj.register_hook(
            lambda gradient: gradient * torch.inf if trainer.state.global_step == 1 else gradient
        )
    trainer.train()
    assert_weights(trainer.model, by_hand(size, skipped=[1], **BALANCING)[0])
    assert trainer.accelerator.scaler.get_scale() == 1024 * 2 / 2 * 2 * 2

    model = Model(balance_loss_coeff=0.5)
    trainer = make_trainer(folder, model, (), gradient_accumulation_steps=1)
    use_fp16_scaler(trainer)
    with pytest.raises(ValueError, match="balance losses unscaled"):
        trainer.train()


def check_checkpoints(folder, size):
    wanted, _ = by_hand(size, **BALANCING)
    saving = {"save_strategy": "steps", "save_steps": 1}
    trainer = make_trainer(folder, Model(world(), **BALANCING), **saving)
    trainer.train()
    trainer.save_model(folder / "final")
    dist.barrier()
    alone = Model(**BALANCING)
    alone.load_state_dict(load_file(folder / "final" / "model.safetensors"))
    assert_weights(alone, wanted)
    for group, step in ((world(), 1), (None, 2)):
        resumed = make_trainer(folder / "resumed", Model(group, **BALANCING), **saving)
        resumed.train(str(folder / f"checkpoint-{step}"))
        assert_weights(resumed.model, wanted)

    # The worst counts as the best, so that it is not the last.
    best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps"}
    trainer = make_trainer(folder / "best", Model(world(), **BALANCING), **saving, **best)
    trainer.train()
    assert trainer.state.best_global_step < 4
    assert_weights(
        trainer.model, load_file(f"{trainer.state.best_model_checkpoint}/model.safetensors")
    )
    if size == 1:
        return

    with pytest.raises(ValueError, match=r"cannot read the optimizer's state.*MoELayerCallback"):
        make_trainer(folder, Model(**BALANCING), ()).train(str(folder / "checkpoint-1"))
    with pytest.raises(checkpoint.CheckpointError, match="is not sharded"):
        make_trainer(folder, Model(world(), **BALANCING)).train(f"{folder}/resumed/checkpoint-3")
    model, partial = Model(world(), **BALANCING), folder / f"partial{dist.get_rank()}"
    shutil.copytree(folder / "checkpoint-1", partial)
    save_file({k: v[:] for k, v in model.state_dict().items()}, partial / "model.safetensors")
    with pytest.raises(checkpoint.CheckpointError, match="holds 2 experts, not 4"):
        make_trainer(folder, model).train(str(partial))


@on_ranks(1, 2)
def test_the_callback_equals_one_process(tmp_path, size):
    check_steps(tmp_path, size)


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
@on_ranks(1)
def test_refusals_checkpoints_and_fp16(tmp_path, size):
    """In one launch, since each imports Trainer. fp16 comes last: accelerate keeps it set."""
    check_guard(tmp_path, size)
    check_checkpoints(tmp_path, size)
    check_fp16(tmp_path, size)


@pytest.mark.slow
@on_ranks(4)
def test_the_callback_finds_the_replicas(tmp_path):
    trainer = make_trainer(tmp_path, Model(comm.init(ep=2).expert_group, **BALANCING))
    trainer.train()
    assert_weights(trainer.model, by_hand(4, **BALANCING)[0])


@pytest.mark.slow
@on_ranks(2)
def test_ranks_that_trainer_does_not_know_of_are_refused(tmp_path):
    for callbacks in ([], [MoELayerCallback]):
        args = TrainingArguments(tmp_path, use_cpu=True)
        trainer = Trainer(Model(world()), args, train_dataset=samples(2), callbacks=callbacks)
        with pytest.raises(ValueError, match="counts 1 process"):
            trainer.train()


WITHOUT_THE_INTEGRATION = """
import sys, torch, moe_layer
from transformers import Trainer, TrainingArguments

class Model(moe_layer.MoELayer):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}

model = torch.nn.Module()
model.layer = Model(moe_layer.MoEConfig(8, 8, 4, 2, balance_loss_coeff=0.1))
model.forward = model.layer.forward
args = TrainingArguments(sys.argv[1], use_cpu=True, gradient_accumulation_steps=2)
try:
    Trainer(model, args, train_dataset=[{"x": torch.ones(8)}] * 16).train()
except ValueError as error:
    print(error, "moe_layer.integrations.transformers" in sys.modules)
"""


@pytest.mark.slow
def test_the_error_needs_no_import_of_the_integration(tmp_path):
    told = run(*PYTHON, "-c", WITHOUT_THE_INTEGRATION, tmp_path).stdout
    assert "MoELayerCallback" in told
    assert told.endswith("False\n")
