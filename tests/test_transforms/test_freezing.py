"""Weights that are packed once, and never go stale."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.models import Model, backward, gradients, whole, wrap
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
from moe_layer import MoELayer, checkpoint, comm
from moe_layer.kernels.backends import ISA_VARIABLE
from moe_layer.transforms import frozen_pack

pytestmark = [pytest.mark.sanitize, pytest.mark.npu, pytest.mark.emulated_npu_ranks]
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


def test_reading_released_weights_does_not_touch_the_layer(packings):
    layer, seen = frozen(release=True), []
    wanted = layer(X)

    def meanwhile(*_):
        with ThreadPoolExecutor(1) as pool:
            seen.append((layer.experts.down_proj, pool.submit(layer, X).result()))

    # This runs in the middle of the experts' own state_dict.
    hook = layer.experts.int8_pack.register_state_dict_pre_hook(meanwhile)
    state = layer.state_dict()
    hook.remove()
    ((weight, y),) = seen
    assert weight is None
    assert torch.equal(y, wanted)
    assert len(packings) == 4
    moe_layer.thaw(layer)
    assert_same_bits(state, layer.state_dict())


def test_the_reading_hook_of_an_old_pickle_does_no_harm():
    layer = frozen(release=True)
    wanted = layer.state_dict()
    layer.experts.register_state_dict_pre_hook(frozen_pack._before_reading)
    assert_same_bits(layer.state_dict(), wanted)
    assert layer.experts.down_proj is None


def test_a_pass_during_a_renewal_sees_no_half_made_pack(monkeypatch):
    layer, real, calls, seen = frozen(release=False), CpuKernels.pack, [], []
    layer.experts.down_proj.mul_(1)

    def pack(*arguments):
        calls.append(1)
        if len(calls) == 2:
            seen.append(layer(X))
        return real(*arguments)

    monkeypatch.setattr(CpuKernels, "pack", pack)
    y = layer(X)
    assert torch.equal(y, make()(X))
    assert torch.equal(seen[0], y)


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


def test_a_load_that_never_finishes_leaves_no_stale_pack():
    layer, other = frozen(release=True), make(seed=1)
    layer.experts._load_from_state_dict(other.experts.state_dict(), "", {}, True, [], [], [])
    ids, probs = torch.randint(4, (len(X), 1)), torch.ones(len(X), 1)
    assert torch.equal(layer.experts(X, ids, probs), other.experts(X, ids, probs))


def test_a_release_empties_no_one_elses_weights():
    layer, other = frozen(release=True), make(seed=1)
    layer.load_state_dict(other.state_dict(keep_vars=True), assign=True)
    assert torch.equal(other(X), make(seed=1)(X))

    model = torch.nn.Sequential(make(), make())
    model[1].experts.down_proj = model[0].experts.down_proj
    with pytest.raises(ValueError, match="down_proj is tied to another module's"):
        moe_layer.freeze(model, release=True)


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


@pytest.mark.filterwarnings("ignore:moe_layer is using its slow reference")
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
    assert layer.to("meta").state_dict()["experts.down_proj"].is_meta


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
    with pytest.raises(ValueError, match="no int8 experts"):
        frozen(False, precision="float")
    with pytest.raises(TypeError, match="release must be True or False"):
        frozen("yes")
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        moe_layer.freeze([make()])
    model = torch.nn.Sequential(make(), make().to("meta"))
    with pytest.raises(ValueError, match="on the meta device"):
        moe_layer.freeze(model)
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.not_sanitized
@on_ranks(2)
def test_frozen_experts_under_every_strategy():
    for strategy in ("alltoall", "mc2", "fused"):
        got = trained_results(frozen(True, group=world(), strategy=strategy))
        assert_within(got, trained_results(frozen(True)), 1e-5)


@either_way
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 7, 40])
def test_the_short_way_for_few_tokens_gives_the_same_bits(isa, monkeypatch, release, dtype, tokens):
    finished, real = [], CpuKernels.infer
    monkeypatch.setattr(CpuKernels, "infer", lambda *a: (real(*a), finished.append(1))[0])
    plain, layer = (make(bias=False, activation="geglu").to(dtype) for _ in range(2))
    moe_layer.freeze(layer, release=release)
    x, mask = X[:tokens].to(dtype), torch.arange(tokens) != 3
    with torch.no_grad():
        assert torch.equal(layer(x, mask), plain(x, mask))
    assert finished

    ids, probs = torch.randint(4, (tokens, 3)), torch.rand(tokens, 3)
    for routing in (
        (ids, probs.bfloat16()),
        (ids.int(), probs),
        (ids[:, ::2], probs[:, ::2].half()),
    ):
        assert torch.equal(layer.experts(x, *routing), plain.experts(x, *routing))
    with pytest.raises(ValueError, match=r"expert_ids must be in \[0, 4\)"):
        layer.experts(x, ids + 4, probs)
    with pytest.raises(ValueError, match="x must have shape"):
        layer.experts(x[:, :5], ids, probs)

    layer.load_state_dict(make(1, bias=False).state_dict())
    plain.load_state_dict(make(1, bias=False).state_dict())
    assert torch.equal(layer.experts(x, ids, probs), plain.experts(x, ids, probs))
    moe_layer.add_lora(layer, 2)[1].data.fill_(1)
    with torch.no_grad():
        assert error(layer.experts(x, ids, probs), plain.experts(x, ids, probs)) > 0.1


@pytest.mark.not_sanitized
@on_ranks(2)
def test_adapters_over_released_experts_train_under_wrappers_and_resume_alone(tmp_path):
    ranks, batches = comm.init(device="cpu"), torch.randn(2, 16, 16)

    def adapted(group=None, seed=0):
        model = Model(group, seed, precision="int8")
        moe_layer.freeze(model, release=True)
        for factor in moe_layer.add_lora(model, 2)[1::2]:
            factor.data.fill_(0.1)
        return model

    alone = adapted()
    backward(alone, batches)
    for wrapper in ("ddp", "fsdp"):
        model = wrap(adapted(ranks.expert_group), wrapper, ranks)
        backward(model, batches, ranks, wrapper)
        # Sums in another order move a few values across an int8 step.
        assert_within(whole(gradients(model), ranks.expert_group), gradients(alone), 0.01)

        checkpoint.save(tmp_path, model)
        checkpoint.load(tmp_path, model)
        assert not any(name.endswith("_proj") for name, _ in model.named_parameters())
        if wrapper == "fsdp":
            with pytest.raises(ValueError, match="adapters are sharded and its released weights"):
                moe_layer.merge_lora(model)
        resumed = adapted(seed=1)
        checkpoint.load(tmp_path, resumed)
        assert_within(resumed.state_dict(), alone.state_dict(), 0.01)
