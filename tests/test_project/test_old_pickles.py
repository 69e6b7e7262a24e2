"""Models that release 0.1.0 stored whole with `torch.save`."""

import io

import pytest
import torch
from support.commands import ROOT
from support.oracle import assert_same_bits, assert_within

import moe_layer

SAMPLES = ROOT / "tests" / "samples" / "pickles-0.1.0"
# Another instruction set rounds the activation otherwise, and may multiply in bf16 in backward.
LIMIT = 0.01


def results(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    y.square().sum().backward()
    return {"y": y, "dx": x.grad}


@pytest.mark.parametrize(
    "name", ["plain", "frozen", "released", "adapters", "released-adapters", "merged"]
)
def test_an_old_pickle_loads_runs_and_can_be_stored_again(name, tmp_path):
    sample = torch.load(SAMPLES / f"{name}.pt", weights_only=False)
    model, x, wanted = sample["model"], sample["x"], {key: sample[key] for key in ("y", "dx")}
    assert list(model.state_dict()) == list(sample["state"])
    assert_within(model.state_dict(), sample["state"], 1e-6)
    assert_within(got := results(model, x), wanted, LIMIT)

    torch.save(model, buffer := io.BytesIO())
    assert_same_bits(results(torch.load(io.BytesIO(buffer.getvalue()), weights_only=False), x), got)
    moe_layer.checkpoint.save(tmp_path, model)
    moe_layer.checkpoint.load(tmp_path, model)
    moe_layer.merge_lora(model), moe_layer.thaw(model)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_within(results(model, x), wanted, 0.05)


def test_the_public_values_load_as_todays_classes():
    kinds = [
        type(value) for value in torch.load(SAMPLES / "plain.pt", weights_only=False)["values"]
    ]
    stored = moe_layer.checkpoint.ExpertLayout, moe_layer.checkpoint.CheckpointError
    assert kinds[:5] == [
        *(moe_layer.LoadStatistics, moe_layer.MergeReport, *stored, moe_layer.RoutingReplay)
    ]
