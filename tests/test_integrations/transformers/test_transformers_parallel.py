"""transformers' expert parallelism on real processes, against one process."""

import itertools
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.oracle import FP32_LIMIT, INT8_FULL_LIMIT, INT8_LIMIT, assert_within, error
from support.ranks import LENDS, WireTap, lending_seen, on_ranks
from support.tiny_models import (
    MODELS,
    experts_of,
    gradients,
    model_results,
    tiny_model,
    tokens,
    whole_tensor,
)
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import moe_layer
from moe_layer import training
from moe_layer.integrations.transformers import expert_parallel, register_experts, unfused
from moe_layer.sharding.discovery import ExpertsAccessor, local

SHARED_BATCH = {"tp_size": 2, "tp_plan": {}, "ep_size": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in (*MODELS, "Llama4Text"):
        tiny_model(name).save_pretrained(folder / name)
    return folder


def load(folder, implementation, ep_implementation="moe_layer", dtype="auto", **layout):
    config = DistributedConfig(ep_implementation=ep_implementation, **layout) if layout else None
    return AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation=implementation, distributed_config=config, dtype=dtype
    ).train()


def two_steps(model, batches=1, own=0):
    """SGD with clipping, on two micro-batches a step. Returns what each step saw and left."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, seen = torch.optim.SGD(trained, lr=0.1, foreach=False), {}
    for step in range(2):
        for micro in range(2):
            batch = tokens(seed=2 * step + micro).chunk(batches)[own]
            (model(batch, labels=batch).loss / 2).backward()
        seen |= {f"{name} {step}": gradient for name, gradient in gradients(model).items()}
        seen[f"norm {step}"] = training.clip_grad_norm_(model, 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return seen | {name: whole_tensor(p) for name, p in model.named_parameters()}


def assert_trains_like_one_process(folder, implementation, **layout):
    got = two_steps(
        load(folder, implementation, **layout),
        layout.get("fsdp_size", 1),
        dist.get_rank() // layout.get("tp_size", 1),
    )
    alone = load(folder, "eager", dtype=layout.get("dtype", "auto"))
    assert_within(got, two_steps(alone), FP32_LIMIT)


@pytest.mark.parametrize("layout", [SHARED_BATCH, {"fsdp_size": 2, "ep_size": 2}], ids=str)
@on_ranks(2)
def test_gradients_and_norm_equal_one_processs(saved, layout):
    for name in MODELS:
        with WireTap() as tap:
            assert_trains_like_one_process(saved / name, "moe_layer_float", **layout)
        assert sum(tap.sent) > 0


@pytest.mark.slow
@on_ranks(4)
def test_with_expert_replicas_and_tensor_parallelism(saved):
    """FSDP reduces fp64, like fp16, in another way than fp32 and bf16."""
    layouts = {"fsdp_size": 4, "ep_size": 2}, {"fsdp_size": 2, "tp_size": 2, "ep_size": 4}
    for layout, dtype in itertools.product(layouts, ("float32", "float64")):
        assert_trains_like_one_process(
            saved / "GraniteMoe", "moe_layer_float", dtype=dtype, **layout
        )


@pytest.mark.slow
@on_ranks(4)
def test_lending_and_two_levels(saved):
    register_experts("large", precision="float", ranks_per_node=2, **LENDS)
    layout = {"fsdp_size": 4, "ep_size": 4}
    for name in ("GraniteMoe", "GptOss"):  # the second has transposed weights and its own gate
        with lending_seen() as loans:
            assert_trains_like_one_process(saved / name, "large", **layout)
        assert loans
    with_norm = load(saved / "GptOss", "large", **layout)
    for experts in experts_of(with_norm):
        experts.has_post_expert_norm, experts._apply_post_expert_norm = True, lambda y, ids: y
    with pytest.warns(UserWarning, match="no effect on .*GptOssExperts"):
        with_norm(tokens())


@on_ranks(2)
def test_a_modules_own_gate_is_lent_in_int8(saved):
    def results(precision, **options):
        register_experts("tested", precision=precision, **options)
        return model_results(load(saved / "GptOss", "tested", **SHARED_BATCH), tokens())

    with lending_seen() as loans:
        lent, lent_in_full = results("int8", **LENDS), results("int8_full", **LENDS)
    assert loans
    assert_within(lent, results("int8", borrow_experts=2, link_gbps=1e-6), 1e-3)  # none pays
    # Without the options, backward keeps other values and so rounds elsewhere.
    unfused = results("int8")
    assert_within(lent, unfused, INT8_LIMIT)
    assert_within(lent_in_full, unfused, INT8_FULL_LIMIT)


@on_ranks(2)
def test_either_half_works_with_transformers_own_other_half(saved):
    folder = saved / "Mixtral"
    assert_trains_like_one_process(folder, "grouped_mm", **SHARED_BATCH)
    for theirs in ("all_to_all", "all_reduce"):
        layout = SHARED_BATCH | {"ep_implementation": theirs}
        assert_trains_like_one_process(folder, "moe_layer_float", **layout)


@on_ranks(2)
def test_adapters_over_released_int8_experts_train_like_one_process(saved):
    def adapted(name, **layout):
        model = load(saved / name, "moe_layer", **layout).requires_grad_(False)
        floats = weakref.ref(local(experts_of(model)[0].gate_up_proj).untyped_storage())
        moe_layer.freeze(model, release=True)
        assert floats() is None
        torch.manual_seed(0)
        moe_layer.add_lora(model, rank=2)
        return model

    for name in ("GraniteMoe", "GptOss"):
        ours, alone = adapted(name, **SHARED_BATCH), adapted(name)
        one_token = tokens(1)[:, :1]
        assert error(ours(one_token).logits, alone(one_token).logits) < FP32_LIMIT
        state = {key: whole_tensor(tensor) for key, tensor in ours.state_dict().items()}
        assert_within(state, alone.state_dict(), 0)
        # Sums in another order move a few values across an int8 step.
        assert_within(two_steps(ours), two_steps(alone), 0.01)
        for model in (ours, alone):
            moe_layer.thaw(model)
            moe_layer.merge_lora(model)
        merged = {key: whole_tensor(tensor) for key, tensor in ours.state_dict().items()}
        assert_within(merged, alone.state_dict(), 1e-4)

    sharded = load(saved / "Mixtral", "moe_layer", fsdp_size=2)
    with pytest.raises(ValueError, match="under FSDP"):
        moe_layer.freeze(sharded)
    with pytest.raises(ValueError, match="wrapped already"):
        moe_layer.add_lora(sharded, 2)


@on_ranks(2)
def test_llama4_under_tensor_and_expert_parallelism(saved):
    folder, experts = saved / "Llama4Text", "model.layers.*.feed_forward.experts"
    assert_trains_like_one_process(folder, "moe_layer_float", tp_size=2)
    plan = {f"{experts}.{name}": "grouped_gemm" for name in ("gate_up_proj", "down_proj")}
    plan[experts] = "ep_dispatch_experts"
    with WireTap() as tap:
        assert_trains_like_one_process(folder, "moe_layer_float", **SHARED_BATCH, ep_plan=plan)
    assert sum(tap.sent) > 0


@pytest.mark.parametrize("layout", [SHARED_BATCH, {"fsdp_size": 2, "ep_size": 2}], ids=str)
@on_ranks(2)
def test_an_error_on_one_rank_is_raised_on_all_and_the_next_pass_is_right(saved, layout):
    def fail(*_, **__):
        raise KeyError("it broke")

    def breaking(owner, name):
        return lambda _: mock.patch.object(owner, name, fail)

    everywhere = [
        breaking(expert_parallel, "accessor_of_experts"),
        lambda experts: experts.register_forward_pre_hook(fail),
    ]
    reading = [breaking(ExpertsAccessor, "weights"), breaking(moe_layer.checks, "compute_dtype")]
    own_code = [breaking(unfused, "select"), breaking(unfused, "_activate")]
    theirs = [breaking(expert_parallel.DispatchAndCombine, "_run_their_experts")]
    for name, implementation, faults in (
        ("Mixtral", "moe_layer", everywhere + reading),
        ("GptOss", "moe_layer", everywhere + reading + own_code),
        ("Mixtral", "grouped_mm", everywhere + theirs),
    ):
        experts = experts_of(load(saved / name, implementation, **layout))[0]
        inputs = torch.randn(6, 32), torch.randint(4, (6, 2)), torch.rand(6, 2)
        wanted = experts(*inputs)
        for fault in faults:
            with (
                fault(experts) if dist.get_rank() == 1 else nullcontext(),
                pytest.raises(Exception, match="it broke"),
            ):
                experts(*inputs)
            assert torch.equal(experts(*inputs), wanted)


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2)
def test_a_refused_bypass_on_one_rank_is_raised_on_all(saved, compiled):
    for change in (lambda m: moe_layer.add_lora(m, 2), lambda m: moe_layer.freeze(m, release=True)):
        model = load(saved / "Mixtral", "moe_layer", **SHARED_BATCH)
        change(model)
        wanted = model(tokens()).logits
        if compiled:
            model.model.layers[0].mlp.compile(backend="eager")
            assert torch.equal(model(tokens()).logits, wanted)
        if dist.get_rank() == 1:
            model.set_experts_implementation("eager")
        with pytest.raises(RuntimeError, match="its experts_implementation is 'eager'"):
            model(tokens())


@on_ranks(2)
def test_the_early_end_of_a_recomputation_is_no_fault(saved):
    """torch ends it with an exception, as soon as backward has all that it needs."""
    x, ids, probs = torch.randn(6, 32).requires_grad_(), torch.randint(4, (6, 2)), torch.rand(6, 2)
    for name, implementation in itertools.product(("Mixtral", "GptOss"), ("moe_layer", "eager")):
        experts = experts_of(load(saved / name, implementation, **SHARED_BATCH))[0]
        outputs = experts(x, ids, probs), checkpoint(experts, x, ids, probs, use_reentrant=False)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in outputs))
