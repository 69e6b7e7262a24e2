"""Budgets for what a full-size step asks of a GPU, with default settings and in bf16."""

from collections import Counter

import pytest
import torch

from benchmarks.gpu import SHAPES

pytestmark = pytest.mark.triton
PRECISIONS = "float", "int8", "int8_full"
# GB through memory in each precision, on one rank and on each of eight.
BUDGETS = {
    "qwen3": {1: (16, 18, 24), 8: (23, 24, 28)},
    "mixtral": {1: (17, 21, 26), 8: (12.5, 13.5, 15.5)},
    "deepseek-v3": {1: (78, 101, 129), 8: (55, 50, 50)},
}


def trace_of(shape="qwen3", **settings):
    from benchmarks.tracing import traced

    return traced("sm_90", 132, SHAPES[shape], **settings)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("shape", BUDGETS)
def test_a_step_keeps_its_budgets_of_bytes_and_launches(shape, ranks, precision):
    launches = trace_of(shape, ranks=ranks, precision=precision).launches
    budget = BUDGETS[shape][ranks][PRECISIONS.index(precision)]
    assert 0.8 * budget < sum(each.bytes for each in launches) / 1e9 <= budget
    assert len(launches) <= (75 if ranks == 1 else 330)
    # The count has seen every product: the experts' six, and the router's three.
    tokens, hidden, width, experts, top_k = SHAPES[shape]
    operations = 18 * tokens * top_k * hidden * width + 6 * tokens * hidden * experts
    assert sum(each.operations for each in launches) == pytest.approx(operations, rel=0.02)


def weight_casts(trace, weights):
    """In each direction, how many times over all float32 weights are cast."""
    sizes = Counter()
    for launch in trace.launches:
        if launch.name == "cast from torch.float32" and launch.bytes in (4 * weights, 2 * weights):
            sizes[launch.direction] += launch.bytes
    return sizes["forward"] / (6 * weights), sizes["backward"] / (6 * weights)


@pytest.mark.parametrize(
    "settings", [{}, {"ranks": 8}, {"workspace_bytes": 1 << 30}, {"recompute": True}], ids=str
)
def test_float32_weights_are_cast_at_most_once_in_a_direction(settings):
    _, hidden, width, experts, _ = SHAPES["qwen3"]
    weights = 3 * hidden * width * experts // settings.get("ranks", 1)
    for precision, casts in zip(PRECISIONS, [(1, 1), (0, 1), (0, 0)], strict=True):
        trace = trace_of(precision=precision, weights_dtype=torch.float32, **settings)
        assert weight_casts(trace, weights) == casts, precision


def test_products_leave_multiprocessors_free_only_beside_a_transfer(monkeypatch):
    def sizes(limit="", **settings):
        monkeypatch.setenv("NCCL_MAX_CTAS", limit)
        launches = trace_of(precision="float", **settings).launches
        return [each.multiprocessors for each in launches if each.name.startswith("gate_up")]

    assert sizes() == sizes(ranks=8, strategy="alltoall") == [132]
    assert sizes("8", ranks=8, strategy="mc2") == [124, 132, 124]
    assert sizes("500", ranks=8, strategy="mc2") == [66, 132, 66]
    assert set(sizes(ranks=8, strategy="fused")) == {116}
