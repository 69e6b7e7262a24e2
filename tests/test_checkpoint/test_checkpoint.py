"""`checkpoint.save` and `checkpoint.load`."""

import copy
import errno
import itertools
import json
import os
import pickle
import resource
import shutil
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.memory import heap_bytes
from support.models import Model, backward, number_experts, whole, wrap
from support.oracle import assert_same_bits, assert_within, transparent_layer
from support.ranks import on_ranks, world
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from moe_layer import MoEConfig, MoELayer, add_lora, checkpoint, comm, training
from moe_layer.checkpoint import CheckpointError, files, reading

SAMPLES = Path(__file__).parents[1] / "samples"
MANIFEST = "moe_checkpoint.json"
BALANCED = {"bias_update_rate": 0.01}


def optimizer_state(model, optimizer, group=None):
    named = (
        (f"{name}/{key}", value)
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    )
    return whole(named, group)


def everything(model, optimizer, group=None):
    return whole(model.state_dict(), group) | optimizer_state(model, optimizer, group)


def step(model, optimizer, x, ranks=None, wrapper=None):
    backward(model, [x], ranks, wrapper)
    optimizer.step()
    optimizer.zero_grad()


def trained(group=None, kind=torch.optim.Adam, ranks=None, **options):
    model = Model(group, **BALANCED | options)
    optimizer = kind(model.parameters(), lr=0.01)
    step(model, optimizer, torch.randn(8, 16), ranks)
    return model, optimizer


def assert_refused(path, message, model, optimizer, group=None):
    before = everything(model, optimizer, group)
    with pytest.raises(CheckpointError, match=message):
        checkpoint.load(path, model, optimizer)
    assert_same_bits(everything(model, optimizer, group), before)


@on_ranks(4)
def test_each_expert_comes_back_with_its_own_number(tmp_path):
    grids = {ep: comm.init(ep, device="cpu") for ep in (1, 2, 4)}
    alone, _ = dist.new_subgroups(1)
    odd = {"num_experts": 6, "expert_size": 5, "activation": "gelu"}
    for options, sizes in ({}, (1, 2, 4)), (odd, (1, 2)):
        wanted = number_experts(Model(**options)).state_dict()
        for source in (None, "fsdp"):
            group = grids[2].expert_group
            model = number_experts(Model(group, **options), group)
            checkpoint.save(tmp_path, wrap(model, source, grids[2]))
            for ep, wrapper in itertools.product(sizes, [None, "fsdp"]):
                group = grids[ep].expert_group
                model = wrap(Model(group, seed=1, **options), wrapper, grids[ep])
                checkpoint.load(tmp_path, model)
                assert_same_bits(whole(model.state_dict(), group), wanted)
        model = Model(seed=1, **options)
        if dist.get_rank() == 3:
            checkpoint.load(tmp_path, model, process_group=alone)
            assert_same_bits(model.state_dict(), wanted)
    with pytest.raises(CheckpointError, match=r"hold only a part of .*experts.gate_up_proj"):
        checkpoint.save(tmp_path / str(dist.get_rank()), Model(world()), process_group=alone)


@on_ranks(4)
def test_a_run_resumed_at_another_size_matches_an_unbroken_one(tmp_path):
    grids = {ep: comm.init(ep, device="cpu") for ep in (1, 2, 4)}
    batches = torch.randn(4, 16, 16, dtype=torch.float64)

    def build(ep, wrapper, **options):
        model = Model(grids[ep].expert_group, **BALANCED, **options).double()
        model = wrap(model, wrapper, grids[ep])
        return model, torch.optim.Adam(model.parameters(), 0.01 if not options else 0.5)

    for first, second in [
        ((2, None), (4, None)),
        ((2, "ddp"), (2, "fsdp")),
        ((4, "fsdp"), (1, "ddp")),
    ]:
        (model, optimizer), ranks = build(*first), grids[first[0]]
        for x in batches[:2]:
            step(model, optimizer, x, ranks, first[1])
        with torch.no_grad():  # leaves a demand that has not moved the bias yet
            model(batches[2].chunk(4)[ranks.rank].repeat(8, 1))
        checkpoint.save(tmp_path, model, optimizer, extra={"rank": ranks.rank})
        saved = everything(model, optimizer, ranks.expert_group)
        step(model, optimizer, batches[3], ranks, first[1])
        wanted = everything(model, optimizer, ranks.expert_group)

        (model, optimizer), ranks = build(*second, seed=1), grids[second[0]]
        assert checkpoint.load(tmp_path, model, optimizer) == {"rank": 0}
        assert_same_bits(everything(model, optimizer, ranks.expert_group), saved)
        step(model, optimizer, batches[3], ranks, second[1])
        assert_within(everything(model, optimizer, ranks.expert_group), wanted, 1e-10)


@on_ranks(2)
def test_the_bias_and_the_pending_counts_survive_in_a_bf16_model(tmp_path):
    def build(group):
        options = {"bias_update_rate": 0.001, "top_k": 1, "renormalize": False}
        return transparent_layer(group, **options).bfloat16()

    layer, rank = build(world()), dist.get_rank()
    layer.router.expert_bias.fill_(1.001)
    layer(5 * torch.eye(16, dtype=torch.bfloat16)[[rank] * [7, 1][rank]])
    checkpoint.save(tmp_path / "two", layer)
    one, alone = build(None), dist.new_subgroups(1)[0]
    checkpoint.load(tmp_path / "two", one, process_group=alone)
    checkpoint.save(tmp_path / f"one{rank}", one, process_group=alone)
    dist.barrier()
    checkpoint.load(tmp_path / "one0", two := build(world()))
    for loaded in (one, two):
        assert loaded.load_statistics().per_expert.tolist() == [7, 1, 0, 0]
        training.update_balancing_bias(loaded)
        assert loaded.router.expert_bias.tolist() == pytest.approx([1, 1.002, 1.002, 1.002])


@on_ranks(2)
def test_adapters_hooked_state_and_foreign_dtensors_are_resharded(tmp_path):
    def build(group, start):
        model, mesh = Model(group), init_device_mesh("cpu", (2,))
        experts = model.layers[0].experts

        def own(tensor):
            return tensor.chunk(2)[group.rank()] if group else tensor

        experts.adapter = nn.Parameter(own(start + torch.arange(12.0).view(4, 3)))
        experts.down_proj, packed = None, {"value": own(start + torch.arange(8.0).view(4, 2))}
        experts.register_state_dict_post_hook(
            lambda _, state, prefix, __: state.update({f"{prefix}down_proj": packed["value"] * 2})
        )
        experts.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *__: packed.update(value=state.pop(f"{prefix}down_proj") / 2)
        )
        stack = start + torch.arange(15.0).view(3, 5)
        model.stack = nn.Parameter(distribute_tensor(stack, mesh, [Shard(0 if group else 1)]))
        model.head.requires_grad_(False)
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    model, optimizer = build(world(), 0)
    for parameter in (model.stack, model.layers[0].experts.adapter):
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    checkpoint.save(tmp_path, model, optimizer)
    checkpoint.load(tmp_path, *(loaded := build(None, 100)))
    assert_same_bits(everything(*loaded), everything(model, optimizer, world()))


@on_ranks(2)
def test_optimizer_state_is_resharded_by_expert_or_refused(tmp_path):
    ranks, alone = comm.init(device="cpu"), dist.new_subgroups(1)[0]
    model, optimizer = trained(world(), torch.optim.Adafactor, ranks, bias=False)
    checkpoint.save(tmp_path, model, optimizer)
    for group in (None, world()):
        other, fresh = trained(group, torch.optim.Adafactor, ranks, bias=False, seed=1)
        checkpoint.load(tmp_path, other, fresh)
        assert_same_bits(everything(other, fresh, group), everything(model, optimizer, world()))
    sharded = wrap(Model(world(), bias=False, **BALANCED), "fsdp", ranks)
    fresh = torch.optim.Adafactor(sharded.parameters())
    assert_refused(tmp_path, "row_var for .* cannot be resharded", sharded, fresh)

    # The factors of a stack of biases mix the experts, even where a rank has only one.
    with pytest.raises(CheckpointError, match=r"for layers.0.experts.gate_up_proj_bias cannot be"):
        checkpoint.save(tmp_path, *trained(world(), torch.optim.Adafactor, ranks, num_experts=2))
    model, optimizer = trained(world(), ranks=ranks)
    optimizer.state[model.layers[1].experts.down_proj]["norm"] = torch.tensor(ranks.rank)
    with pytest.raises(CheckpointError, match=r"agree on .* norm for layers.1.experts.down_proj"):
        checkpoint.save(tmp_path, model, optimizer)

    own, one = tmp_path / str(ranks.rank), Model()
    optimizer = torch.optim.LBFGS(one.parameters(), max_iter=2)
    optimizer.step(lambda: backward(one, torch.ones(1, 2, 16)) or 1.0)
    checkpoint.save(own, one, optimizer, process_group=alone)
    checkpoint.load(own, one, fresh := torch.optim.LBFGS(one.parameters()), process_group=alone)
    assert torch.equal(*(o.state_dict()["state"][0]["d"] for o in (optimizer, fresh)))
    two = Model(world())
    with pytest.raises(CheckpointError, match="cannot be resharded"):
        checkpoint.load(tmp_path / "0", two, torch.optim.LBFGS(two.parameters()))


def test_names_do_not_depend_on_wrappers_or_on_the_order_of_parameters(tmp_path):
    model, optimizer = trained()
    extra = {"milestones": Counter([3]), "state": torch.arange(3), "best": (1.5, None)}
    checkpoint.save(str(tmp_path), torch.compile(model), optimizer, extra=extra)
    other = Model(seed=1, **BALANCED)
    fresh = torch.optim.Adam(list(other.parameters())[::-1], fused=True)
    wrapped = copy.copy(other)
    wrapped._modules = other._modules | {"head": checkpoint_wrapper(torch.compile(other.head))}
    torch.testing.assert_close(checkpoint.load(tmp_path, wrapped, fresh)["state"], extra["state"])
    assert repr(checkpoint.read_extra(tmp_path)) == repr(extra)
    assert_same_bits(everything(other, fresh), everything(model, optimizer))
    assert (fresh.param_groups[0]["lr"], fresh.param_groups[0]["fused"]) == (0.01, True)


def test_several_optimizers_are_stored_together(tmp_path):
    def build(seed):
        model = Model(seed=seed)
        sgd = torch.optim.SGD(model.head.parameters(), momentum=0.9)
        return model, [torch.optim.Adam(model.layers.parameters()), sgd]

    (model, optimizers), (other, fresh) = build(0), build(1)
    for optimizer in optimizers:
        step(model, optimizer, torch.randn(8, 16))
    checkpoint.save(tmp_path, model, optimizers)
    checkpoint.load(tmp_path, other, fresh)
    for got, wanted in zip(fresh, optimizers, strict=True):
        assert_same_bits(everything(other, got), everything(model, wanted))


def test_a_damaged_file_is_refused_by_name(tmp_path):
    checkpoint.save(tmp_path, *trained())
    model, optimizer = trained(seed=1)
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert len(files) == 5
    for file in files:
        good = file.read_bytes()
        for place in (0, len(good) // 2, len(good) - 1):
            file.write_bytes(good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :])
            assert_refused(tmp_path, file.name, model, optimizer)
            file.write_bytes(good[:place])
            assert_refused(tmp_path, file.name, model, optimizer)
        file.unlink()
        assert_refused(tmp_path, f"{file.name} is missing", model, optimizer)
        file.write_bytes(good)

    manifest = json.loads((tmp_path / MANIFEST).read_text())
    for change, message in [
        ({"version": 3, "files": None}, "format version 3, .* reads up to 2"),
        ({"folder": ".."}, "is damaged"),
    ]:
        (tmp_path / MANIFEST).write_text(json.dumps(manifest | change))
        assert_refused(tmp_path, message, model, optimizer)


def test_a_checkpoint_that_does_not_fit_is_refused_by_name(tmp_path):
    checkpoint.save(tmp_path, *trained())
    for options, message in [
        ({"expert_size": 8}, r"experts.gate_up_proj has shape \[4, 48, 16\], .* \[4, 16, 16\]"),
        ({"constant_experts": 1}, "lacks layers.0.constant_experts.alpha_1"),
        ({"bias_update_rate": None}, "no place for layers.0.router.expert_bias"),
        ({"kind": torch.optim.RMSprop}, "the state of Adam, not of RMSprop"),
    ]:
        assert_refused(tmp_path, message, *trained(seed=1, **options))

    model, _ = trained(seed=1)
    part = torch.optim.Adam(model.layers.parameters())
    assert_refused(tmp_path, "no place for the state of head.bias", model, part)
    assert_refused(tmp_path, "that is not the model's", model, trained()[1])
    checkpoint.save(tmp_path, model, part)
    assert_refused(tmp_path, "no optimizer state for head.bias, head.weight", *trained())
    checkpoint.save(tmp_path, model)
    assert_refused(tmp_path, r"the state of 0 optimizer\(s\), not of 1", *trained())
    with pytest.raises(CheckpointError, match="meta device; call to_empty"):
        checkpoint.load(tmp_path, model.to("meta"))


@on_ranks(2)
def test_a_fault_on_one_rank_is_raised_on_all_and_loses_nothing(tmp_path):
    ranks = comm.init(device="cpu")
    model, optimizer = trained(world(), ranks=ranks)
    checkpoint.save(tmp_path, model, optimizer, extra="old")
    files = sorted(tmp_path.rglob("*"))

    def assert_save_fails(message, path=tmp_path, **arguments):
        with pytest.raises(CheckpointError, match=message):
            checkpoint.save(path, **{"model": model, "optimizer": optimizer} | arguments)
        assert checkpoint.load(tmp_path, model, optimizer) == "old"
        assert sorted(tmp_path.rglob("*")) == files
        dist.barrier()

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]) if ranks.rank else limits)
    assert_save_fails("rank 1 could not write: .*File too large")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with mock.patch.object(os, "replace", side_effect=OSError(errno.ENOSPC, "No space left")):
        assert_save_fails("No space left")
    assert_save_fails("extra must hold only .* got Model", extra=[Model()])
    assert_save_fails(r"got str \(on rank 1\)", optimizer=[optimizer, "adam"][ranks.rank])
    assert_save_fails("must agree on .*optimizer", optimizer=[optimizer, None][ranks.rank])
    assert_save_fails("File exists", tmp_path / MANIFEST)

    if ranks.rank:
        (file,) = tmp_path.glob("*/__1_0.distcp")
        file.write_bytes(file.read_bytes()[::-1])
    dist.barrier()
    other = trained(world(), ranks=ranks, seed=1)
    assert_refused(tmp_path, "__1_0.distcp is damaged", *other, world())


@on_ranks(1)
def test_a_save_killed_at_any_moment_leaves_a_whole_checkpoint(tmp_path):
    """A child is killed before its first, second, ... operation on a file, until one survives."""
    models, outcomes = [Model(seed=0), Model(seed=1)], []
    checkpoint.save(tmp_path / "old", models[0], extra=0)
    for moment in itertools.count():
        path = shutil.copytree(tmp_path / "old", tmp_path / str(moment))
        if not (child := os.fork()):
            events = itertools.count()

            def kill(event, _, moment=moment, events=events):
                changes_files = event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
                if changes_files and next(events) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(kill)
            checkpoint.save(path, models[1], extra=1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        outcomes.append(checkpoint.load(path, loaded := Model(seed=2)))
        assert_same_bits(loaded.state_dict(), models[outcomes[-1]].state_dict())
        checkpoint.save(path, nn.Linear(1, 1))
        assert len(list(path.iterdir())) == 2
        if status != -signal.SIGKILL:
            break
    assert status == 0
    assert outcomes == sorted(outcomes)
    assert min(Counter(outcomes)[outcome] for outcome in (0, 1)) > 5


def test_files_that_are_not_the_checkpoints_are_left_alone(tmp_path):
    checkpoint.save(tmp_path, model := Model())
    (first,) = tmp_path.glob("moe-*")
    (tmp_path / "moe-results").mkdir()
    theirs = [tmp_path / "index.json", tmp_path / "moe-results" / "values.pt", first / "notes"]
    for file in theirs:
        file.write_text("mine")
    checkpoint.save(tmp_path, model)
    assert [file.read_text() for file in theirs] == ["mine"] * 3
    assert list(first.iterdir()) == [first / "notes"]

    (tmp_path / "moe-results" / MANIFEST).write_text("mine")
    with pytest.raises(CheckpointError, match="exists, and is no checkpoint's"):
        checkpoint.save(tmp_path / "moe-results", model)
    assert (tmp_path / "moe-results" / MANIFEST).read_text() == "mine"


class _MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_code_from_a_checkpoint(tmp_path):
    checkpoint.save(tmp_path, model := Model())
    manifest, trap = files.read_manifest(tmp_path), _MakesFolder(tmp_path / "ran")

    def reseal():
        fields = json.loads((tmp_path / MANIFEST).read_text())
        fields["files"] = {n: files.finish_file(manifest.folder / n) for n in manifest.files}
        (tmp_path / MANIFEST).write_text(json.dumps(fields))

    (manifest.folder / ".metadata").write_bytes(pickle.dumps(trap))
    reseal()
    checkpoint.load(tmp_path, model)
    torch.save(trap, manifest.folder / "values.pt")
    reseal()
    for read in (checkpoint.read_extra, lambda path: checkpoint.load(path, model)):
        with pytest.raises(CheckpointError, match=r"values.pt"):
            read(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_torchs_own_tools_read_the_tensors(tmp_path):
    checkpoint.save(tmp_path, model := Model())
    dcp_to_torch_save(next(tmp_path.glob("moe-*")), tmp_path / "all.pt")
    stored = torch.load(tmp_path / "all.pt")
    got = {name: stored[f"model/{name}"] for name in model.state_dict()}
    assert_same_bits(got, model.state_dict())


def test_the_sample_of_format_1_still_loads():
    """Two ranks saved it. It stands for users' checkpoints, so it must never be written anew."""
    layer = MoELayer(MoEConfig(2, 3, 4, 2, bias_update_rate=0.5))
    optimizer = torch.optim.Adam(layer.parameters())
    assert checkpoint.load(SAMPLES / "checkpoint-1", layer, optimizer) == {"step": 7}
    for parameter in layer.parameters():
        counting = torch.arange(parameter.numel()).view_as(parameter).float()
        wanted = {"step": torch.tensor(7.0), "exp_avg": -counting, "exp_avg_sq": 2 * counting}
        assert_same_bits(optimizer.state[parameter] | {"": parameter}, wanted | {"": counting})
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert layer.load_statistics().per_expert.tolist() == [9, 1, 3, 3]
    training.update_balancing_bias(layer)
    assert layer.router.expert_bias.tolist() == [0.5, 2.5, 3.5, 4.5]


def test_saving_works_with_the_writer_of_torch_2_11(tmp_path):
    """It completes a copy of the metadata."""
    finish, (saved, loaded) = FileSystemWriter.finish, (transparent_layer() for _ in range(2))

    def on_a_copy(writer, metadata, results):
        finish(writer, copy.copy(metadata), results)

    with mock.patch.object(FileSystemWriter, "finish", on_a_copy):
        checkpoint.save(tmp_path, saved)
    checkpoint.load(tmp_path, loaded)
    assert_same_bits(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize("function", [checkpoint.save, checkpoint.load])
def test_arguments_in_torchs_order_get_one_line(function, tmp_path):
    with pytest.raises(CheckpointError, match=r"^cannot \w+ a checkpoint: path must .* Linear$"):
        function(nn.Linear(2, 2), tmp_path)


def adapted(alpha, group=None):
    model = Model(group)
    for factor in add_lora(model, 2, alpha)[1::2]:
        nn.init.constant_(factor, 0.1)
    return model


def test_loras_alpha_is_restored(tmp_path):
    saved, loaded, x = adapted(32), adapted(None), torch.randn(8, 16)
    assert not torch.equal(loaded(x), saved(x))
    checkpoint.save(tmp_path, saved)
    loaded.layers[0].experts = checkpoint_wrapper(loaded.layers[0].experts)
    checkpoint.load(tmp_path, loaded)
    assert torch.equal(loaded(x), saved(x))

    # As earlier releases wrote it.
    fields = json.loads((tmp_path / MANIFEST).read_text())
    values = torch.load(file := tmp_path / fields["folder"] / "values.pt")
    del values["lora_scales"]
    torch.save(values, file)
    fields["files"]["values.pt"] = files.finish_file(file)
    (tmp_path / MANIFEST).write_text(json.dumps(fields))
    checkpoint.load(tmp_path, loaded := adapted(6))
    assert loaded.layers[1].experts.lora_scale == 3


@on_ranks(2)
def test_what_is_taken_from_one_rank_is_compared(tmp_path):
    rank = dist.get_rank()
    with pytest.raises(CheckpointError, match=r"agree on the LoRA alpha of layers.0.experts"):
        checkpoint.save(tmp_path, adapted(1 + rank, world()))
    with pytest.raises(CheckpointError, match=r"different values of .*each pipeline stage a group"):
        checkpoint.save(tmp_path, Model(seed=rank))
    for name in ("layers.1.experts.down_proj", "head.bias"):
        for in_optimizer in (False, True):
            model, optimizer = trained()
            tensor = model.get_parameter(name)
            tensor = optimizer.state[tensor]["exp_avg"] if in_optimizer else tensor.data
            tensor.view(-1)[-1] += rank * 0.01
            with pytest.raises(CheckpointError, match=rf"values of \S*{name}\S*, and only"):
                checkpoint.save(tmp_path, model, optimizer)
    assert not list(tmp_path.iterdir())

    def build(shift):
        model = nn.Sequential(Model(**BALANCED), nn.BatchNorm1d(3))
        model.mask = nn.Parameter(torch.tensor([-torch.inf, torch.nan, 0]))
        model[1](torch.arange(6.0).view(2, 3) * (1 + shift))
        return model

    def assert_first_ranks_is_stored(model):
        checkpoint.save(tmp_path, model)
        checkpoint.load(tmp_path, loaded := build(5))
        torch.testing.assert_close(
            loaded.state_dict(), build(0).state_dict(), rtol=0, atol=0, equal_nan=True
        )

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the ranks differ")
        assert_first_ranks_is_stored(build(rank))
    model = build(0)
    model[0].layers[0].router.expert_bias += rank
    model[0].head.weight.data *= 1 + rank * 2**-23
    with pytest.warns(match=r"differ in model/0.head.weight, model/0.layers.0.router.expert_bias;"):
        assert_first_ranks_is_stored(model)


@on_ranks(4)
def test_stages_whose_experts_are_spread_need_a_group_each(tmp_path):
    group, stage = dist.new_subgroups(2)[0], dist.get_rank() // 2
    model = Model(group)
    model.layers[0].experts.down_proj.data += dist.get_rank() == 3
    with pytest.raises(CheckpointError, match=r"values of model/layers.0.experts.down_proj, and"):
        checkpoint.save(tmp_path, model)
    checkpoint.save(tmp_path / str(stage), model, process_group=group)
    checkpoint.load(tmp_path / str(stage), loaded := Model(group, seed=1), process_group=group)
    assert_same_bits(loaded.state_dict(), model.state_dict())


@on_ranks(8)
def test_eight_ranks_load_one_ranks_chunks_in_little_memory(tmp_path):
    def build(group):
        layer = MoELayer(MoEConfig(256, 256, 16, 2), group)
        return layer, torch.optim.SGD(layer.parameters(), momentum=0.9)

    def measured(window, buffer, readinto=reading._Window.readinto):
        nonlocal peak
        peak = max(peak, heap_bytes())  # memory is highest when there is a buffer to read into
        return readinto(window, buffer)

    alone, _ = dist.new_subgroups(1)
    saved, optimizer = build(None)
    for parameter in saved.parameters():
        optimizer.state[parameter]["momentum_buffer"] = -parameter.detach()
    if dist.get_rank() == 0:
        checkpoint.save(tmp_path, saved, optimizer, process_group=alone)
    layer, optimizer = build(world())
    dist.barrier()
    with mock.patch.object(reading._Window, "readinto", measured):
        before, peak = heap_bytes(), 0
        checkpoint.load(tmp_path, layer, optimizer)
    share = 2 * sum(parameter.nbytes for parameter in layer.parameters())
    assert share < peak - before < 2 * share
    for name, own in layer.experts.named_parameters():
        assert torch.equal(own, saved.experts.get_parameter(name).chunk(8)[dist.get_rank()])
        assert torch.equal(optimizer.state[own]["momentum_buffer"], -own)


@on_ranks(2)
def test_a_part_of_a_chunk_is_read_whatever_its_strides_and_dtype(tmp_path):
    mesh, alone = init_device_mesh("cpu", (2,)), dist.new_subgroups(1)[0]
    path, counting = tmp_path / str(dist.get_rank()), torch.arange(105.0).view(3, 5, 7)
    for order, dtype in zip(
        itertools.permutations(range(3)),
        itertools.cycle([torch.bfloat16, torch.int8, torch.float64]),
    ):
        wanted, model = counting.permute(order), nn.Module()
        model.register_buffer("values", wanted.to(dtype))
        checkpoint.save(path, model, process_group=alone)
        for axis, block in itertools.product(range(3), (8, 100, 1000)):
            model.values = distribute_tensor(torch.zeros(wanted.shape), mesh, [Shard(axis)])
            with mock.patch.object(reading, "_BLOCK_BYTES", block):
                checkpoint.load(path, model, process_group=alone)
            assert torch.equal(model.values.full_tensor(), wanted)
