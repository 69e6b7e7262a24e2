"""The router's fast path for inference on a CPU."""

import pytest
import torch
from support.native import CpuKernels
from support.oracle import small_config

from moe_layer import MoELayer, RoutingReplay


@pytest.fixture
def fast_calls(monkeypatch):
    finished, real = [], CpuKernels.choose_experts
    monkeypatch.setattr(CpuKernels, "choose_experts", lambda *a: (real(*a), finished.append(1))[0])
    return finished


def outputs(layer, x, **options):
    y = layer(x, **options)
    return y, *layer.router(x.flatten(0, -2)), layer.load_statistics(reset=True).per_expert


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("settings", "is_fast"),
    [
        ({}, True),
        ({"score": "sigmoid", "routing_scale": 2.5}, True),
        ({"renormalize": False, "shared_expert_size": 8, "copy_experts": 2}, True),
        ({"zero_experts": 2}, False),
        ({"capacity_factor": 0.5}, False),
        ({"num_groups": 2, "top_groups": 1}, False),
        ({"bias_update_rate": 0.1}, False),
    ],
    ids=str,
)
def test_it_gives_the_same_bits_and_counts(isa, fast_calls, settings, is_fast, dtype):
    layer = MoELayer(small_config(**settings), dtype=dtype).eval()
    x = torch.randn(3, 5, 16, dtype=dtype)
    x[0, 1], x[2, 3, 4] = 0, torch.nan
    wanted = outputs(layer, x)
    assert not fast_calls
    with torch.inference_mode():
        got = outputs(layer, x)
    assert len(fast_calls) == 2 * is_fast
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
def test_hooks_replays_and_odd_inputs_are_honoured():
    layer, x = MoELayer(small_config()).eval(), torch.randn(6, 16)
    y = layer(x)
    assert torch.equal(layer(x.T.contiguous().T), y)
    assert torch.equal(layer(x[0]), y[0])
    assert layer(x[:0]).shape == (0, 16)
    with pytest.raises(ValueError, match="x must have shape"):
        layer(x[:, :5])
    with pytest.raises(ValueError, match="x must have shape"):
        layer.router(x[:, :5])

    with RoutingReplay() as recording:
        chosen = layer.router(x).expert_ids
    with recording:
        assert torch.equal(layer.router(-x).expert_ids, chosen)

    layer.router.register_forward_hook(lambda _, __, out: out._replace(probs=0 * out.probs))
    assert not layer(x).any()
