"""`load_statistics` and `moe_layer.testing` on transformers' models."""

import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks
from support.tiny_models import experts_of, tiny_model, tokens
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import moe_layer
from moe_layer.testing import check_gradients, int8_errors


def chosen(model, batch):
    """Each layer's routes for each expert, from the logits that transformers itself returns."""
    with torch.no_grad():
        logits = model(batch, output_router_logits=True).router_logits
    return [each.topk(2).indices.flatten().bincount(minlength=4).tolist() for each in logits]


def counted(model, **options):
    found = moe_layer.load_statistics(model, **options)
    return [load.per_expert.tolist() for load in found.values()]


@pytest.mark.parametrize("name", ["Mixtral", "GptOss"])
def test_load_statistics_count_each_route_once(name):
    model, batch = tiny_model(name, "moe_layer"), tokens()
    assert counted(model) == [[0] * 4] * 2
    wanted = chosen(model, batch)
    assert counted(model, reset=True) == wanted
    assert list(moe_layer.load_statistics(model)) == [
        f"model.layers.{i}.mlp.experts" for i in (0, 1)
    ]

    model.train().gradient_checkpointing_enable()
    model(batch, labels=batch).loss.backward()
    assert counted(model, reset=True) == wanted
    moe_layer.freeze(model.eval(), release=True)
    with torch.inference_mode():
        wanted = chosen(model, batch)
    assert counted(model) == wanted


def test_counting_costs_compiled_experts_no_second_graph():
    model = tiny_model("Mixtral", "moe_layer")
    torch.compiler.reset()
    experts = torch.compile(experts_of(model)[0], fullgraph=True, backend="aot_eager")
    call = torch.randn(2, 32), torch.tensor([[0, 1], [1, 3]]), torch.ones(2, 2)
    experts(*call)
    with torch.compiler.set_stance("fail_on_recompile"):
        experts(*call)
    assert counted(model)[0] == [2, 4, 0, 2]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tiny_model("Mixtral").save_pretrained(folder := tmp_path_factory.mktemp("mixtral"))
    return folder


@on_ranks(2)
def test_load_statistics_are_the_groups_under_either_expert_parallelism(saved):
    wanted = chosen(tiny_model("Mixtral"), tokens())
    for exchange, layout, batch in (
        ("moe_layer", {"fsdp_size": 2}, tokens().chunk(2)[dist.get_rank()]),
        ("moe_layer", {"tp_size": 2, "tp_plan": {}}, tokens()),
        ("all_to_all", {"fsdp_size": 2}, tokens().chunk(2)[dist.get_rank()]),
        ("all_reduce", {"tp_size": 2, "tp_plan": {}}, tokens()),
    ):
        config = DistributedConfig(ep_size=2, ep_implementation=exchange, **layout)
        model = AutoModelForCausalLM.from_pretrained(
            saved, experts_implementation="moe_layer_float", distributed_config=config
        )
        with int8_errors(model) as report:
            model(batch, labels=batch).loss.backward()
        assert all(0.002 < layer["down"] < 0.05 for layer in report.values())
        assert len(report) == 2
        assert counted(model) == wanted, exchange
        for load, routes in zip(moe_layer.load_statistics(model).values(), wanted, strict=True):
            per_rank = [sum(routes[:2]), sum(routes[2:])]
            assert load.per_rank.tolist() == load.computed_per_rank.tolist() == per_rank
    with pytest.raises(ValueError, match="before you wrap or parallelise"):
        check_gradients(model, batch)


@pytest.mark.parametrize(
    ("name", "implementation", "dtype"),
    [
        ("Mixtral", "moe_layer", torch.float32),
        pytest.param("GptOss", "moe_layer_int8_full", torch.float32, marks=pytest.mark.slow),
        pytest.param("DeepseekV3", "moe_layer_float", torch.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_a_whole_model_passes_the_gradient_check(name, implementation, dtype):
    model, batch = tiny_model(name, implementation).to(dtype), tokens(2)
    errors = check_gradients(model, batch, labels=batch)
    assert errors.keys() == {"output", *dict(model.named_parameters())}
    assert errors["output"] > 1e-3


def test_the_unfused_path_reports_its_int8_error():
    model, batch = tiny_model("GptOss", "moe_layer"), tokens()
    with int8_errors(model) as report:
        model(batch, labels=batch).loss.backward()
    errors = report["model.layers.0.mlp.experts"]
    assert {"output", "x", "probs", "gate_up", "down", "gate_up_bias"} < errors.keys()
    assert 0.002 < errors["output"] < 0.035
