"""`batch_invariant=True`: a token's output has the same bits whatever surrounds it."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from support.memory import Allocations
from support.oracle import (
    INT8_LIMIT,
    STRATEGIES,
    Problem,
    assert_within,
    error,
    layer_results,
    small_config,
)
from support.ranks import WireTap, gather, on_ranks, whole, world

import moe_layer
from moe_layer import MoELayer
from moe_layer.comm.counts import GradNeeds, exchange_counts
from moe_layer.comm.transport import GroupTransport
from moe_layer.engine import cost
from moe_layer.engine.cost import cost_inputs
from moe_layer.functional import moe
from moe_layer.kernels import Activation, invariant, select

pytestmark = pytest.mark.npu
ON = {"batch_invariant": True}
SIZES = {"hidden_size": 40, "expert_size": 21, "num_experts": 8, "top_k": 3, "precision": "int8"}
EVERYTHING = {
    "bias": True,
    "shared_expert_size": 13,
    "shared_expert_gate": True,
    "zero_experts": 1,
    "copy_experts": 2,
    "constant_experts": 3,
    "score": "sigmoid",
    "routing_scale": 1.3,
    "top_k": 5,
}
GROUPED = {"num_groups": 2, "bias_update_rate": 0.01, "renormalize": False, "activation": "geglu"}
SMALL_WORKSPACE = {"strategy": "fused", "workspace_bytes": 60_000}


def make_layer(group=None, dtype=None, rank=0, **options):
    """The same weights at every group size, with adapters if given their `rank`."""
    torch.manual_seed(0)
    layer = MoELayer(small_config(**SIZES | options), group, dtype=dtype)
    if layer.constant_experts is not None:
        for table in layer.constant_experts.parameters():
            torch.nn.init.normal_(table)
    size, place = (1, 0) if group is None else (group.size(), group.rank())
    for factor in moe_layer.add_lora(layer, rank) if rank else ():
        factor.data.copy_(0.1 * torch.randn(8, *factor.shape[1:]).chunk(size)[place])
    return layer


@torch.no_grad()
def in_batches(layer, x, sizes):
    return torch.cat([layer(part) for part in x.split(sizes)])


@pytest.mark.parametrize("options", [EVERYTHING | {"rank": 2}, GROUPED], ids=["all", "grouped"])
def test_a_token_has_the_same_bits_in_any_batch_and_on_any_threads(backend, set_threads, options):
    layer, x = make_layer(backend=backend, **options, **ON), torch.randn(41, 40)
    set_threads(1)
    wanted = layer(x)
    for threads, sizes in [(1, [1, 40]), (3, [2, 7, 32])][: 1 if backend == "triton" else 2]:
        set_threads(threads)
        assert torch.equal(in_batches(layer, x, sizes), wanted)
    moe_layer.freeze(layer, release=True)
    assert torch.equal(in_batches(layer, x[:2], 2), wanted[:2])


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_only_the_flag_makes_a_lone_token_agree_with_a_batch(name, set_threads):
    """Adapters this wide reach the native matmul that sums a few rows in another order. The batch
    is large enough for torch to split its loops between threads."""

    def agrees(**flag):
        layer, x = make_layer(backend=name, rank=256, **EVERYTHING, **flag), torch.randn(701, 40)
        set_threads(3)
        wanted = layer(x)
        set_threads(1)
        alone = in_batches(layer, x[:8], 1)
        return torch.equal(alone, wanted[:8]), torch.equal(layer(x.flip(0)).flip(0), wanted)

    assert all(agrees(**ON))
    assert not all(agrees())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, "autocast"])
def test_modes_masks_packs_and_workspaces_keep_the_bits(dtype):
    autocast, dtype = (True, torch.float32) if dtype == "autocast" else (False, dtype)
    x, mask = torch.randn(50, 40, dtype=dtype), torch.rand(50) < 0.5
    for options in (EVERYTHING, {}):
        with torch.autocast("cpu", enabled=autocast):
            layer = make_layer(dtype=dtype, **options, **ON)
            wanted = layer(x)
            assert torch.equal(layer(x.where(mask[:, None], torch.nan), mask)[mask], wanted[mask])
            for more in (SMALL_WORKSPACE, {"recompute": True}, {"precision": "int8_full"}):
                other = make_layer(dtype=dtype, **options, **more, **ON)
                assert torch.equal(other(x), wanted)
                assert torch.equal(in_batches(other.eval(), x, 30), wanted)
            for release in (False, True):
                moe_layer.freeze(layer, release=release)
                assert torch.equal(in_batches(layer, x, [1, 49]), wanted)


@pytest.mark.parametrize("options", [EVERYTHING | {"rank": 2}, GROUPED, SMALL_WORKSPACE], ids=str)
def test_outputs_and_gradients_are_still_the_layers(options):
    x, dy = torch.randn(2, 64, 40)
    got = layer_results(make_layer(**options, **ON), x, dy)
    wanted = layer_results(make_layer(**options | {"precision": "float"}), x, dy)
    assert_within(got, wanted, INT8_LIMIT)


@pytest.mark.slow
def test_compiled_code_has_eagers_bits():
    torch.compiler.reset()
    layer = make_layer(dtype=torch.bfloat16, **EVERYTHING, **SMALL_WORKSPACE, **ON)
    twin, (x, dy) = copy.deepcopy(layer), torch.randn(2, 50, 40, dtype=torch.bfloat16)
    twin.compile(fullgraph=True, backend="aot_eager")
    assert_within(layer_results(twin, x, dy), layer_results(layer, x, dy), 2**-8)
    with torch.no_grad():
        assert torch.equal(torch.compile(layer, fullgraph=True)(x), layer(x))


@on_ranks(2, 4)
def test_a_token_has_the_same_bits_at_any_group_size_and_strategy(size):
    counts, x = {2: [46, 1], 4: [30, 0, 1, 16]}[size], torch.randn(47, 40)
    schedules = [{"strategy": strategy} for strategy in STRATEGIES] + [SMALL_WORKSPACE]
    cases = ("cpu", torch.bfloat16, EVERYTHING | {"rank": 2}), ("reference", torch.float32, GROUPED)
    torch.set_num_threads(1 + dist.get_rank() % 2)
    for name, dtype, options in cases:
        options = options | {"backend": name, "dtype": dtype}
        own = x.to(dtype).split(counts)[dist.get_rank()]

        def output(group, tokens, options=options, **more):
            return make_layer(group, **options, **more)(tokens).detach()

        wanted = output(None, x.to(dtype), **ON)
        for schedule in schedules:
            assert torch.equal(torch.cat(gather(output(world(), own, **schedule, **ON))), wanted)
        assert not torch.equal(torch.cat(gather(output(world(), own))), output(None, x.to(dtype)))


@on_ranks(2)
def test_gradients_unused_slots_and_repeated_ids_across_ranks():
    problem = Problem.make(90, 32, 24, experts=6, top_k=3, bias=True)
    problem.ids[::5, 1], problem.ids[::7], problem.ids[3::4, 0] = -1, -1, problem.ids[3::4, 2]
    own, alone = problem.share(dist.get_rank(), [70, 20]), problem.run(**ON)["y"]
    for options in ({"strategy": "mc2"}, SMALL_WORKSPACE | {"recompute": True}):
        got = whole(own.run(group=world(), **options, **ON))
        assert torch.equal(got["y"], alone)
        assert_within(got, problem.wanted(), INT8_LIMIT)


@on_ranks(1, 2)
def test_fused_bounds_the_memory_of_the_returning_rows(size):
    problem = Problem.make(256 * size, 256, 8, experts=8, top_k=8)
    own, workspace = problem.share(dist.get_rank(), [256] * size), 3 << 20

    def excess(**options):
        with Allocations() as allocations, torch.no_grad():
            moe(expert_ids=own.ids, **own.leaves, group=world(), **options, **ON)
        return allocations.peak - 3 * own.dy.nbytes

    assert excess(strategy="auto", workspace_bytes=workspace) < workspace / 3 < excess()


@on_ranks(2)
def test_waves_are_cut_finer_when_each_run_of_tokens_chooses_one_rank():
    ids, transport = (torch.arange(64) // 32)[:, None].expand(64, 2), GroupTransport(world(), "")
    counts = exchange_counts(transport, ids, 1, GradNeeds.NOTHING, {})
    for most_routes, count in ((64, 4), (32, 8), (1, 64)):
        waves = counts.waves(
            select("cpu", ids.device, torch.float32), 4, most_routes, per_route=True
        )
        assert len(waves) == count
        assert 2 * max(sum(wave.receive_counts) for wave in waves) == max(most_routes, 4)


@on_ranks(4)
def test_the_cost_model_knows_the_wire_bytes():
    problem = Problem.make(4096, 256, 8, experts=16, top_k=6, dtype=torch.bfloat16)
    with WireTap() as tap:
        problem.share(dist.get_rank(), [1024] * 4).run(group=world(), strategy="fused", **ON)
    sizes, traffic = (
        cost_inputs(256, 8, 2, 4, 6, torch.bfloat16, "int8", True),
        cost.even_traffic(1024, 16, 6, 4),
    )
    sent = sum(gather(torch.tensor(sum(tap.sent)))) / 4
    assert sent == pytest.approx(cost.wire_bytes(sizes, traffic), rel=0.02)
    assert sent > 1.1 * cost.wire_bytes(sizes._replace(per_route=False), traffic)


@on_ranks(2)
def test_ranks_that_disagree_all_raise():
    own, first = Problem.make().share(dist.get_rank(), [4, 4]), dist.get_rank() == 0
    with pytest.raises(ValueError, match=r"batch_invariant=True.* has batch_invariant=False"):
        own.run(group=world(), batch_invariant=first)
    with pytest.raises(ValueError, match="rank 0 has backend=reference and rank 1 has backend=cpu"):
        own.run(group=world(), backend="reference" if first else "cpu", **ON)


def test_what_cannot_keep_the_promise_is_refused():
    with pytest.raises(ValueError, match="but precision is 'float'"):
        Problem.make().run(precision="float", **ON)
    with pytest.raises(ValueError, match="but precision is 'float'"):
        small_config(**ON)
    with pytest.raises(ValueError, match="capacity_factor must be None under batch_invariant"):
        small_config(**SIZES, capacity_factor=2.0, **ON)
    with pytest.raises(TypeError, match="batch_invariant must be True or False"):
        small_config(**SIZES, batch_invariant=1)


def test_nan_stays_in_its_token():
    layer, x = make_layer(backend="reference", **EVERYTHING, **ON), torch.randn(6, 40)
    wanted = layer(x)
    x[0, 0], x[1, 3] = torch.nan, torch.inf
    got = layer(x)
    assert not got[:2].isfinite().any()
    assert torch.equal(got[2:], wanted[2:])


def test_the_invariant_functions_are_accurate_and_blind_to_position():
    z = torch.cat([3 * torch.randn(200, 7), torch.tensor([[-200, -90, -20, 0, 20, 90, 200]])])
    pairs = [
        (invariant.sigmoid, torch.sigmoid),
        (invariant.softmax, lambda z: z.softmax(1)),
        (lambda z: invariant.sigmoid_shares(z.round() - 300), lambda z: z.round().softmax(1)),
        (invariant.sigmoid_shares, lambda z: z.sigmoid() / z.sigmoid().sum(1, keepdim=True)),
    ]
    for curve in ("silu", "gelu", "quick_gelu", "tanh_gelu", "relu2"):
        pairs.append((invariant.InvariantActivation(curve, False), Activation(curve, False)))
    for ours, usual in pairs:
        torch.testing.assert_close(ours(z).double(), usual(z.double()), rtol=1e-6, atol=2e-7)
        assert torch.equal(torch.cat([ours(row) for row in z.split(1)]), ours(z))


@pytest.mark.parametrize("has_float64", [True, False])
def test_the_invariant_product_is_accurate_and_the_same_in_any_order(monkeypatch, has_float64):
    monkeypatch.setattr(invariant, "_WITHOUT_FLOAT64", () if has_float64 else ("cpu",))
    for depth, shift in itertools.product((1, 1024, 8200), (0, 30)):
        x, weight, order = *(torch.randn(2, 9, depth) + shift), torch.randperm(depth)
        x[0] = 0
        got = invariant.linear(x, weight)
        assert error(got, x.double() @ weight.double().T) < 4e-6
        assert torch.equal(invariant.linear(x[:, order], weight[:, order]), got)
