"""Weights that are packed once, and never go stale."""

import copy
import io

import pytest
import torch
from support.native import CpuKernels
from support.oracle import (
    INT8_LIMIT,
    assert_same_bits,
    assert_within,
    error,
    here,
    layer_results,
    small_config,
)
from support.ranks import on_ranks, world

import moe_layer
from moe_layer import MoELayer
from moe_layer.kernels.backends import ISA_VARIABLE

X, DY = torch.randn(2, 40, 48, generator=torch.Generator().manual_seed(0))
either_way = pytest.mark.parametrize("release", [False, True])


def make(seed=0, group=None, **options):
    torch.manual_seed(seed)
    settings = {"precision": "int8", "hidden_size": 48, "shared_expert_size": 20, "bias": True}
    return MoELayer(small_config(**settings | options), group)


def frozen(release, **options):
    layer = make(**options)
    moe_layer.freeze(layer, release=release)
    return layer


def trained_results(layer):
    return {name: t for name, t in layer_results(layer, *here(X, DY)).items() if t is not None}


@pytest.fixture
def packings(monkeypatch):
    calls, real = [], CpuKernels.pack
    monkeypatch.setattr(CpuKernels, "pack", lambda *a: (calls.append(1), real(*a))[1])
    return calls


@either_way
@pytest.mark.parametrize(
    "options", [{}, {"activation": "gelu", "rotate": False, "recompute": True}]
)
def test_frozen_experts_give_the_same_output_and_pass_gradients(backend, release, options):
    wanted = trained_results(make(backend=backend, **options))
    got = trained_results(frozen(release, backend=backend, **options))
    assert got.keys() == {"y", "x", "router.weight"}
    assert torch.equal(got["y"], wanted["y"])
    assert_within(got, {name: wanted[name] for name in got}, 0.02 if release else 0)


@either_way
def test_weights_are_packed_once(packings, release):
    layer = frozen(release)
    assert len(packings) == 4
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            layer(X)
    layer.state_dict()
    layer.to("cpu", torch.float32)(X)
    assert len(packings) == 4


def test_the_pack_is_what_runs():
    layer = frozen(release=False)
    before = layer(X)
    layer.experts.int8_pack._packs[1].scales.mul_(2)
    assert error(layer(X), before) > 0.1


def test_release_frees_the_floats_and_thaw_returns_the_same_parameters():
    layer, wanted = make(), make().state_dict()
    parameters = list(layer.parameters())
    layer.experts.down_proj_bias.requires_grad_(False)
    moe_layer.freeze(layer, release=True)
    assert layer.experts.gate_up_proj is layer.shared_expert.down_proj is None
    assert sum(p.nbytes for p in parameters if p.dim() == 3) == 0
    assert list(layer.state_dict()) == list(wanted)
    assert_within(layer.state_dict(keep_vars=True), wanted, 0.01)
    assert layer.experts.gate_up_proj is None

    moe_layer.thaw(layer)
    assert all(a is b for a, b in zip(layer.parameters(), parameters, strict=True))
    assert [n for n, p in layer.named_parameters() if not p.requires_grad] == [
        "experts.down_proj_bias"
    ]
    assert_within(layer.state_dict(), wanted, 0.01)
    layer.load_state_dict(make(seed=1).state_dict())
    assert torch.equal(layer(X), make(seed=1)(X))


@either_way
@pytest.mark.parametrize("assign", [False, True])
def test_loading_leaves_no_stale_pack(release, assign):
    layer = frozen(release)
    layer.load_state_dict(make(seed=1).state_dict(), assign=assign)
    assert torch.equal(layer(X), make(seed=1)(X))
    assert (layer.experts.down_proj is None) == release


def test_a_partial_or_failed_load_leaves_released_weights_as_they_were():
    layer = frozen(release=True)
    wanted = layer(X)
    layer.load_state_dict(layer.state_dict())
    assert "experts.down_proj" in layer.load_state_dict({}, strict=False).missing_keys
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict(layer.state_dict() | {"experts.down_proj": torch.ones(1)})
    assert layer.experts.down_proj is None
    assert torch.equal(layer(X), wanted)


def _train_after_all(experts):
    experts.down_proj.requires_grad_()
    experts(X, torch.zeros(len(X), 1, dtype=torch.int64), torch.ones(len(X), 1))
    experts.down_proj.data[0, 0, 0] = 9
    experts.down_proj.requires_grad_(False)


@pytest.mark.parametrize(
    "change",
    [
        lambda experts: experts.state_dict()["down_proj"][0, 0].fill_(1),
        lambda experts: experts.down_proj.data.mul_(2),
        lambda experts: setattr(experts.down_proj, "data", experts.down_proj * 2),
        lambda experts: setattr(
            experts, "down_proj", torch.nn.Parameter(experts.down_proj * 2, False)
        ),
        lambda experts: experts.bfloat16().float(),
        _train_after_all,
    ],
)
def test_other_changes_leave_no_stale_pack(change):
    layer, plain = frozen(release=False), make()
    before = layer(X)
    change(layer.experts)
    plain.load_state_dict(layer.state_dict())
    assert not torch.equal(plain(X), before)
    assert torch.equal(layer(X), plain(X))


@either_way
def test_a_frozen_layer_can_be_copied_pickled_and_cast(release):
    layer, file = frozen(release), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    for twin in (copy.deepcopy(layer), torch.load(file, weights_only=False)):
        assert torch.equal(twin(X), layer(X))
        twin.load_state_dict(make(seed=1).state_dict())
        assert torch.equal(twin(X), make(seed=1)(X))
        moe_layer.thaw(twin)
        assert len(twin.state_dict()) == len(layer.state_dict())
    assert torch.equal(layer(X), make()(X))

    ids, probs = torch.randint(4, (len(X), 1)), torch.ones(len(X), 1)
    wanted = layer.experts(X, ids, probs)
    assert error(layer.bfloat16().experts(X.bfloat16(), ids, probs), wanted) < INT8_LIMIT
    assert layer.state_dict()["experts.down_proj"].dtype == torch.bfloat16
    assert layer.to("meta").experts.gate_up_proj_bias.is_meta


@either_way
def test_a_pack_follows_a_change_of_instruction_set(monkeypatch, release):
    layer = frozen(release)
    wanted = layer(X)
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    assert error(layer(X), wanted) < 0.01


def test_freezing_in_inference_mode_still_allows_backward():
    layer = make()
    with torch.inference_mode():
        moe_layer.freeze(layer, release=True)
    assert_same_bits(trained_results(layer), trained_results(frozen(release=True)))


def test_what_cannot_be_frozen_is_refused():
    with pytest.raises(ValueError, match='no experts with precision="int8"'):
        frozen(False, precision="float")
    with pytest.raises(TypeError, match="release must be True or False"):
        frozen("yes")
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        moe_layer.freeze([make()])
    model = torch.nn.Sequential(make(), make().to("meta"))
    with pytest.raises(ValueError, match="on the meta device"):
        moe_layer.freeze(model)
    assert all(parameter.requires_grad for parameter in model.parameters())


@on_ranks(2)
def test_frozen_experts_under_every_strategy():
    for strategy in ("alltoall", "mc2", "fused"):
        got = trained_results(frozen(True, group=world(), strategy=strategy))
        assert_within(got, trained_results(frozen(True)), 1e-5)
