"""`reuse_packed_weights`: fewer packings, the same bits, and never a stale pack."""

import copy
import gc
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from support.oracle import assert_same_bits, small_config
from support.packings import Packings
from support.ranks import on_ranks, world
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import moe_layer
from moe_layer import MoELayer, reuse_packed_weights, training
from moe_layer.torch_support import local

pytestmark = pytest.mark.npu
PACKS = {"int8": 2, "int8_full": 4}  # of one experts module


def make_layer(group=None, **options):
    return MoELayer(small_config(**{"precision": "int8"} | options), group)


def accumulate(model, batches, forward=None):
    """Each micro-batch's output and input gradient, and the sums of the other gradients."""
    model.zero_grad()
    results = {}
    for index, x in enumerate(batches):
        x = x.detach().requires_grad_()
        y = (model if forward is None else forward)(x)
        y.backward(x.detach().to(y.dtype))
        results |= {f"y{index}": y.detach(), f"x{index}": x.grad}
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return results | {name: local(p.grad).clone() for name, p in trained}


def packings_in_a_scope(model, batches, forward=None, backend="auto"):
    """Checks that the scope changes no bit, saves packings and frees its packs."""
    with Packings(backend) as usual:
        wanted = accumulate(model, batches, forward)
    with Packings(backend) as packings, reuse_packed_weights(model):
        assert packings.count == 0
        got = accumulate(model, batches, forward)
        assert packings.alive == packings.count < usual.count
    assert packings.alive == 0
    assert_same_bits(got, wanted)
    return packings.count


@pytest.mark.parametrize("precision", PACKS)
def test_each_projection_is_packed_once_and_no_bit_changes(backend, precision):
    options = {"shared_expert_size": 12, "bias": True, "recompute": True}
    layer = make_layer(precision=precision, backend=backend, **options)
    batches = torch.randn(35, 16).split([32, 3])
    assert packings_in_a_scope(layer, batches, backend=backend) == 2 * PACKS[precision]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_autocast_and_batch_invariance(reentrant):
    layer = make_layer(
        precision="int8_full", batch_invariant=True, expert_size=16, activation="gelu"
    )

    def forward(x):
        with torch.autocast("cpu"):
            return checkpoint(layer, x, use_reentrant=reentrant)

    assert packings_in_a_scope(layer, torch.randn(2, 20, 16), forward) == 4


def test_frozen_released_and_float_layers_beside_a_trained_one():
    model = nn.Sequential(*(make_layer(precision=p) for p in ("float", *["int8_full"] * 2)))
    model.append(make_layer())
    moe_layer.freeze(model[1])
    moe_layer.freeze(model[3], release=True)
    # A freeze holds only forward's packs.
    assert packings_in_a_scope(model, torch.randn(2, 20, 16)) == 2 + 4


def test_compiled_code_reuses_and_does_not_recompile():
    torch.compiler.reset()
    layer, batches = make_layer(precision="int8_full", shared_expert_size=12), torch.randn(2, 9, 16)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    accumulate(layer, batches, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert packings_in_a_scope(layer, batches, compiled) == 8


def test_scopes_nest_and_end_with_an_exception():
    model, x = nn.Sequential(make_layer(), make_layer()), torch.randn(9, 16)
    with Packings() as packings, reuse_packed_weights(model[0]):
        with pytest.raises(KeyError), reuse_packed_weights([model[0], model]):  # noqa: PT012
            model(x), model(x)
            assert (packings.count, packings.alive) == (4, 4)
            raise KeyError
        assert packings.alive == 2
        model(x)
        assert packings.count == 4 + 2
    assert packings.alive == 0
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got int"):
        reuse_packed_weights([model, 3]).__enter__()


def test_a_graph_that_outlives_the_scope_holds_no_pack():
    layer, x = make_layer(precision="int8_full", recompute=True), torch.randn(9, 16)
    wanted, leaves = (
        accumulate(layer, [x]),
        {"x0": x.requires_grad_(), **dict(layer.named_parameters())},
    )
    gc.disable()
    try:
        with Packings() as packings:
            with reuse_packed_weights(layer):
                accumulate(layer, [x])
                y = layer(x)
            assert (packings.count, packings.alive) == (4, 0)
            gradients = torch.autograd.grad(y, [*leaves.values()], x.detach())
            assert packings.alive == 0
    finally:
        gc.enable()
    assert_same_bits({"y0": y, **dict(zip(leaves, gradients, strict=True))}, wanted)


def test_copies_and_state_dicts_take_no_pack_and_inference_leaves_a_usable_one():
    layer, x = make_layer(), torch.randn(1, 9, 16)
    keys, wanted = list(layer.state_dict()), accumulate(layer, x)
    with Packings() as packings, reuse_packed_weights(layer):
        with torch.inference_mode():
            layer(x)
        twin = copy.deepcopy(layer)
        assert list(layer.state_dict()) == keys
        assert_same_bits(accumulate(layer, x), wanted)
        assert packings.count == 2
        twin.experts.down_proj.data.zero_()
        assert not twin(x).any()


def _step_a_master_copy(layer):
    """As Megatron's optimizers do. The write is to values that no stamp samples."""
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
    layer.experts.down_proj.data[:, 0] += 1


def _changed(weight):
    return torch.cat([weight[:, :1] + 1, weight[:, 1:]], dim=1).detach()


CHANGES = {
    "in place": lambda layer: layer.experts.down_proj[:, 0].add_(1),
    "other storage": lambda m: setattr(m.experts.down_proj, "data", _changed(m.experts.down_proj)),
    "other parameter": lambda m: setattr(
        m.experts, "down_proj", nn.Parameter(_changed(m.experts.down_proj))
    ),
    "loaded": lambda layer: layer.load_state_dict(make_layer().state_dict()),
    "through data": lambda layer: layer.experts.gate_up_proj.data.mul_(2),
    "optimizer": _step_a_master_copy,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_visible_change_is_packed_anew(change):
    layer, batches = make_layer(precision="int8_full"), torch.randn(2, 9, 16)
    with Packings() as packings, reuse_packed_weights(layer):
        before = accumulate(layer, batches)
        with torch.no_grad():
            CHANGES[change](layer)
        got = accumulate(layer, batches)
        assert packings.alive == 4 < packings.count <= 8
    assert_same_bits(got, accumulate(layer, batches))
    assert not torch.equal(got["y0"], before["y0"])


@on_ranks(2)
def test_across_ranks_under_each_strategy_and_with_dtensors():
    for strategy in ("alltoall", "mc2", "fused"):
        layer = make_layer(world(), precision="int8_full", strategy=strategy)
        batches = torch.randn(2, 2, 20, 16)[dist.get_rank()]
        assert packings_in_a_scope(layer, batches) == 4
    layer = make_layer()
    mesh, whole = init_device_mesh("cpu", (2,)), torch.randn(8, 16, 24)
    layer.experts.down_proj = nn.Parameter(distribute_tensor(whole, mesh, [Shard(0)]))
    with torch.no_grad():
        with reuse_packed_weights(layer):
            layer(batches)
            layer.experts.down_proj[:, 0].add_(1)
            got = layer(batches)
        assert torch.equal(got, layer(batches))


@on_ranks(2)
def test_under_fsdp_packs_outlive_each_gather_but_not_a_change_of_the_shards():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    batches, policy = (
        torch.randn(2, 2, 20, 16)[dist.get_rank()],
        MixedPrecisionPolicy(torch.bfloat16),
    )
    for group, replicas in ((world(), alone), (alone, world())):
        layers = (make_layer(group, precision="int8_full", shared_expert_size=12) for _ in range(2))
        model = nn.Sequential(*layers)
        training.prepare_for_fsdp(model, replica_group=replicas, mp_policy=policy)
        fully_shard(model, mp_policy=policy)
        shards = [p for name, p in model.named_parameters() if name.endswith("down_proj")]
        assert packings_in_a_scope(model, batches) == 16

        def after_a_change(scope, model=model, shards=shards):
            """The root stays gathered after a forward pass, and so lags behind its shards."""
            model.zero_grad()
            saved = [shard.detach().clone() for shard in shards]
            with torch.no_grad():
                model(batches[0])
            with scope:
                with torch.no_grad():
                    model(batches[0])
                    for shard in shards:
                        shard.mul_(2)
                results = accumulate(model, batches)
            with torch.no_grad():
                for shard, values in zip(shards, saved, strict=True):
                    shard.copy_(values)
            return results

        assert_same_bits(after_a_change(reuse_packed_weights(model)), after_a_change(nullcontext()))


@on_ranks(2)
def test_compiled_code_across_ranks_uses_no_stale_frozen_pack():
    layer, x = make_layer(world()), torch.randn(9, 16)
    moe_layer.freeze(layer)
    compiled = torch.compile(layer.experts, backend="eager")
    with torch.no_grad():
        routing = layer.router(x)
        compiled(x, *routing)
        layer.experts.down_proj.mul_(2)
        assert torch.equal(compiled(x, *routing), layer.experts(x, *routing))
