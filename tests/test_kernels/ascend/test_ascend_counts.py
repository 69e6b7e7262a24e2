"""What a step asks of an NPU, counted on the emulation. docs/ascend.md has the same figures."""

import pytest
import torch
import torch.nn.functional as F
from support.npu import target
from support.npu.census import taking_census
from support.ranks import on_ranks, world

import moe_layer
from moe_layer.functional import merged_matmul, token_permute, token_unpermute
from moe_layer.kernels import WeightList, select

__test__ = target.is_ready()
pytestmark = [pytest.mark.ascend, target.emulated_only()]
# More than a header has numbers, and more than "auto" gives to the vendor's dispatch.
TOKENS = 1024


def census_of(step):
    step()  # which makes the constants that are kept
    with taking_census() as census:
        step()
    return census


def training_step(group=None, hidden_size=128, **options):
    config = moe_layer.MoEConfig(hidden_size, 128, 8, 2, backend="ascend", **options)
    layer = moe_layer.MoELayer(config, group, dtype=torch.bfloat16)
    x, dy = torch.randn(2, TOKENS, hidden_size, dtype=torch.bfloat16)
    leaves = [x.requires_grad_(), *layer.parameters()]
    return census_of(lambda: torch.autograd.grad(layer(x), leaves, dy))


def test_the_census_sees_what_is_slow():
    ids = torch.randint(8, (TOKENS,))
    with taking_census() as census:
        ids.sort(), ids.float().sort(), ids // 2, ids.int() // 2
        torch._assert_async(ids.min() >= 0)
        (ids.cpu() + 1).tolist(), int(ids[0])
    assert census.off_the_ai_cores(TOKENS) == ["sort", "floor_divide", "add"]
    assert census.waits == ["_assert_async", "cpu", "_local_scalar_dense"]


@pytest.mark.parametrize(
    ("options", "launches"),
    [
        ({}, 68),
        ({"precision": "int8_full"}, 82),
        ({"precision": "float"}, 59),
        ({"shared_expert_size": 128}, 116),
    ],
    ids=str,
)
def test_a_lone_ranks_launches(options, launches):
    census = training_step(**options)
    assert len(census.launches) <= launches
    assert (census.waits, census.off_the_ai_cores(TOKENS)) == ([], [])


@pytest.mark.parametrize(
    "options",
    [
        {"capacity_factor": 1.0, "num_groups": 4, "top_groups": 2},
        {
            "score": "sigmoid",
            "bias_update_rate": 0.01,
            "balance_loss_coeff": 0.01,
            "z_loss_coeff": 1,
        },
        {"zero_experts": 1, "copy_experts": 1, "constant_experts": 1},
        {"activation": "geglu", "clamp": 3.0, "bias": True, "rotate": False},
        {"strategy": "fused", "workspace_bytes": 1 << 20, "recompute": True},
    ],
    ids=str,
)
def test_no_option_makes_a_lone_rank_wait_or_leave_the_ai_cores(options):
    census = training_step(**options)
    assert (census.waits, census.off_the_ai_cores(TOKENS)) == ([], [])


@on_ranks(2)
def test_two_ranks_wait_only_for_their_counts():
    for options, launches in [
        ({}, 198),
        ({"precision": "int8_full"}, 216),
        ({"precision": "float"}, 180),
    ]:
        census = training_step(world(), **options)
        assert len(census.launches) <= launches, len(census.launches)
        assert (census.waits, census.off_the_ai_cores(TOKENS)) == (["cpu"], [])

    # The vendor's dispatch also needs to know of repeated ids, and has counts of its own.
    with target.counting_calls() as calls:
        census = training_step(world(), strategy="mc2")
    assert calls["moe_distribute_dispatch_v2"]
    assert census.waits == ["_local_scalar_dense", "cpu", "cpu"]
    assert not census.off_the_ai_cores(TOKENS)


@pytest.mark.parametrize("rotate", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_bytes_of_packing_a_weight(dtype, rotate):
    weights = torch.randn(4, 256, 1024).to(dtype)
    kernels = select("ascend", weights.device, dtype)
    rows, offsets = kernels.quantize(weights[0, :1], rotate), torch.tensor([0, 1, 1, 1, 1])

    def per_weight(step):
        launches = census_of(step).launches
        return sum(each.bytes for each in launches if "matmul" not in each.name) / weights.numel()

    assert 3 < per_weight(lambda: kernels.matmul(rows, weights, offsets, torch.bfloat16)) < 3.1
    assert per_weight(lambda: kernels.beside_transfers().pack(weights, rotate, False)) < 3.1
    separate = WeightList(weights.unbind())
    assert per_weight(lambda: kernels.matmul(rows, separate, offsets, torch.bfloat16)) < 5.2
    assert per_weight(lambda: kernels.pack(weights, rotate, False)) < 7.1  # which is kept, in NZ


def test_the_public_permutations_and_merged_matmul_keep_to_the_ai_cores():
    x = torch.randn(TOKENS, 32, dtype=torch.bfloat16, requires_grad=True)
    probs, ids = torch.randn(TOKENS, 8, requires_grad=True).topk(2)
    weights = torch.randn(8, 32, 16, dtype=torch.bfloat16)

    def step():
        y = token_unpermute(*token_permute(x, ids), probs)
        torch.autograd.grad(merged_matmul(y, weights, ids).sum(), [x, probs])

    assert not census_of(step).off_the_ai_cores(TOKENS)


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3 = (torch.nn.Linear(32, 48, bias=False) for _ in range(2))
        self.w2 = torch.nn.Identity()

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


def test_merged_matmuls_are_one_launch():
    x, merged = torch.randn(5, 32, dtype=torch.bfloat16), Mlp().bfloat16()
    weights = [torch.randn(32, width, dtype=torch.bfloat16) for width in (48, 7, 7)]
    names = [each.name for each in census_of(lambda: merged_matmul(x, weights)).launches]
    assert [name for name in names if name not in ("arange", "mul")] == ["npu_grouped_matmul"]

    moe_layer.merge_swiglu(merged)
    with target.counting_calls() as calls:
        merged(x).sum().backward()
    assert calls == {"grouped_matmul": 1, "swiglu": 1, "swiglu_backward": 1}
