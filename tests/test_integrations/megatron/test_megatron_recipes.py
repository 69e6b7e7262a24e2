"""What tuned recipes set: Transformer Engine's modules, FP8, graphs, the overlap schedule, FSDP."""

import functools
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from common.megatron_gpt import HAVE_TE, stock_spec
from megatron.core.models.gpt import GPTModel
from megatron.core.package_info import MINOR
from megatron.core.transformer import cuda_graphs
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.moe_layer import MoELayer
from support import gpt
from support.gpt import DISTRIBUTED, GROUPED, SHARED, recompute
from support.nvidia import extension, fsdp
from support.oracle import assert_same_bits
from support.ranks import on_ranks
from torch.utils._python_dispatch import TorchDispatchMode

from moe_layer.comm import pairwise
from moe_layer.comm.transport import GroupTransport
from moe_layer.engine import passes

pytestmark = pytest.mark.megatron
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
OVERLAP = {"overlap_moe_expert_parallel_comm": True}
DELAYED = OVERLAP | {"delay_wgrad_compute": True}
LATENT = {"moe_latent_size": 16}
FUSED = {"gradient_accumulation_fusion": True}


def start(**layout):
    """With Transformer Engine, its grouped experts."""
    return gpt.start(**layout or {"ep": 2}) | (GROUPED if HAVE_TE else {})


RECIPES = {
    "grouped experts": SHARED | FUSED,
    "sequential experts": {"moe_grouped_gemm": False},
    "multi-token prediction": {"mtp_num_layers": 1} | recompute("moe_act", "layernorm"),
    "latent": LATENT | SHARED,
    "delayed wgrad": DELAYED | SHARED | FUSED,
    "delayed wgrad with biases": DELAYED | FUSED | {"add_bias_linear": True},
    "delayed wgrad and early release": DELAYED
    | FUSED
    | {"ep_overlap_early_attn_memory_release": True, "num_layers": 3, "moe_layer_freq": [0, 1, 1]},
    "overlap and latent": (DELAYED | FUSED if MINOR > 16 else OVERLAP) | LATENT | SHARED,
}
if "overlap_dispatch_backward_with_experts_wgrad" in gpt.FIELDS:
    RECIPES["wgrad beside dispatch"] = {"overlap_dispatch_backward_with_experts_wgrad": True}
    RECIPES["latent with a norm"] = LATENT | {"moe_use_norm_before_up_proj": True}


@pytest.mark.usefixtures("transformer_engine")
@pytest.mark.parametrize("recipe", gpt.mostly_slow(RECIPES, "latent", "delayed wgrad"))
@on_ranks(2)
def test_each_recipe_trains_like_stock_in_transformer_engines_modules(recipe):
    def check_modules(model):
        kinds = {type(module).__name__ for module in model.modules()}
        assert ("TEGroupedMLP" in kinds) == (recipe != "sequential experts")
        assert "TERowParallelLinear" in kinds

    gpt.assert_trains_like_stock(
        start() | RECIPES[recipe],
        DISTRIBUTED,
        stock_settings=dict.fromkeys(RECIPES.get("wgrad beside dispatch", ()), False),
        transform=check_modules,
    )


@pytest.mark.usefixtures("transformer_engine")
@pytest.mark.parametrize("saver", ["stock", "ours"])
@pytest.mark.parametrize("form", ["dp_reshardable", slow("fully_reshardable")])
@on_ranks(2)
def test_the_distributed_optimizer_resumes_with_the_other_layer(saver, form, tmp_path):
    first, second = (stock_spec, gpt.ours) if saver == "stock" else (gpt.ours, stock_spec)
    settings, ddp = start() | SHARED, {"use_distributed_optimizer": True}
    trainer = gpt.make_trainer(first, settings, ddp, lr=1e-2)
    gpt.train(trainer, range(2))
    gpt.save(trainer, tmp_path, distrib_optim_sharding_type=form)
    unbroken = gpt.train(trainer, range(2, 5))

    trainer = gpt.make_trainer(second, settings, ddp, weights_seed=2, lr=1e-2)
    gpt.load(trainer, tmp_path, distrib_optim_sharding_type=form)
    gpt.assert_same_curves(gpt.train(trainer, range(2, 5)), unbroken)


# FP8


def keep_experts_out_of_fp8(model):
    from transformer_engine.pytorch import fp8_autocast

    for layer in model.modules():
        if type(layer) is MoELayer:
            layer.experts.forward = fp8_autocast(enabled=False)(layer.experts.forward)


@pytest.mark.usefixtures("transformer_engine")
@pytest.mark.parametrize("recipe", [slow("tensorwise"), "delayed"])
@on_ranks(2)
def test_fp8_in_the_dense_layers_trains_like_stock_with_float_experts(recipe):
    """Rounding to FP8 would turn a difference in the last bit into one of 6%. So whatever our
    model rounds must be within 1e-4 of something that stock rounded, and gives way to that."""
    plain = start() | {"moe_shared_expert_intermediate_size": 32, "moe_ffn_hidden_size": 32}
    settings, seen = plain | {"fp8": "hybrid", "fp8_recipe": recipe}, defaultdict(list)

    def record(x):
        seen[x.shape].append(x.clone())
        return x

    def snap(x):
        nearest = min(seen[x.shape], key=x.dist)
        assert x.dist(nearest) <= 1e-4 * nearest.norm()
        return nearest

    def train(make_spec, before_rounding):
        with mock.patch.object(extension, "_before_rounding", before_rounding):
            trainer = gpt.make_trainer(make_spec, settings, transform=keep_experts_out_of_fp8)
            return gpt.train(trainer)

    wanted, got = train(stock_spec, record), train(gpt.ours, snap)
    gpt.assert_same_curves(got, wanted)
    assert (got[0] - gpt.train(gpt.make_trainer(gpt.ours, plain), [0])).abs().max() > 1e-3


@pytest.mark.slow
@pytest.mark.usefixtures("transformer_engine")
@pytest.mark.parametrize("saver", ["stock", "ours"])
@on_ranks(2)
def test_checkpoints_with_delayed_scaling_go_both_ways(saver, tmp_path):
    """Stock's experts keep their scales in `_extra_state`, and ours have none."""
    first, second = (stock_spec, gpt.ours) if saver == "stock" else (gpt.ours, stock_spec)
    settings = start() | {"fp8": "hybrid", "fp8_recipe": "delayed", "moe_ffn_hidden_size": 32}
    trainer = gpt.make_trainer(first, settings)
    gpt.train(trainer, range(2))
    gpt.save(trainer, tmp_path, with_optimizer=False)
    saved = [parameter.clone() for parameter in trainer.gpt.parameters()]
    wanted = gpt.train(trainer, [2])

    trainer = gpt.make_trainer(second, settings, weights_seed=2)
    gpt.load(trainer, tmp_path, with_optimizer=False)
    assert all(map(torch.equal, trainer.gpt.parameters(), saved))
    torch.testing.assert_close(gpt.train(trainer, [2]), wanted, rtol=0.05, atol=0)  # FP8's rounding


@pytest.mark.usefixtures("transformer_engine")
@on_ranks(2)
def test_fp8_parameters_leave_the_experts_unquantised():
    fp8 = {"fp8": "hybrid", "fp8_recipe": "tensorwise", "fp8_param": True}
    config = gpt.make_config(**start() | gpt.BF16 | fp8)
    model = GPTModel(config, gpt.ours(config, precision="int8"), 256, gpt.CONTEXT)
    tokens = gpt.batches(0)[0][:, 1:]
    Float16Module(config, model)(tokens, torch.zeros_like(tokens), None).square().mean().backward()
    layer = model.decoder.layers[0]
    assert type(layer.self_attention.linear_qkv.weight).__name__ == "Float8Tensor"
    for weight in layer.mlp.experts.parameters():
        assert (type(weight), weight.dtype) == (torch.nn.Parameter, torch.bfloat16)
    assert any(weight.grad.any() for weight in layer.mlp.experts.parameters())


@on_ranks(1)
def test_fp4_and_a_false_fp8_are_accepted():
    for change in ({"fp8": False}, {"fp4": "e2m1"}):
        config = gpt.make_config(**start(ep=1))
        spec = gpt.ours(config).layer_specs[0].submodules.mlp
        vars(config).update(change)
        assert gpt.our_layers(gpt.build(spec, config))


# The overlap schedule


@pytest.mark.usefixtures("either_modules")
@on_ranks(2)
def test_the_overlap_schedule_trains_like_stock():
    settings = start() | OVERLAP | SHARED | (recompute("layernorm") if HAVE_TE else {})
    gpt.assert_trains_like_stock(settings, DISTRIBUTED)


@pytest.mark.slow
@pytest.mark.usefixtures("transformer_engine")
@pytest.mark.parametrize("choice", ["alltoall", "mc2", "fused", "deepep", "hybridep"])
@on_ranks(2)
def test_the_overlap_schedule_takes_any_strategy_and_dispatcher(choice):
    settings, options = start() | DELAYED | FUSED | {"moe_router_dtype": "fp32"}, {}
    if choice.endswith("ep"):
        settings |= {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": choice}
    else:
        options = {"strategy": choice, "workspace_bytes": 1 << 16}
    stock = {"moe_token_dispatcher_type": "alltoall"}
    gpt.assert_trains_like_stock(settings, None, functools.partial(gpt.ours, **options), stock)


@pytest.mark.slow
@pytest.mark.usefixtures("transformer_engine")
@on_ranks(4)
def test_the_overlap_schedule_lends_experts_and_crosses_to_a_node_once():
    def skew(model):
        for layer in model.decoder.layers:
            layer.pre_mlp_layernorm.bias.data.fill_(1)
            layer.mlp.router.weight.data[:2] += 0.2

    options = {"borrow_experts": 1, "ranks_per_node": 2, "workspace_bytes": 1 << 16}
    spec, settings = functools.partial(gpt.ours, **options), start(ep=4) | DELAYED | FUSED
    with (
        mock.patch("moe_layer.engine.cost.loan_price", return_value=1),
        mock.patch.object(passes, "start_returning", wraps=passes.start_returning) as returns,
    ):
        gpt.assert_trains_like_stock(settings, None, spec, transform=skew)
    assert returns.called


@pytest.mark.slow
@pytest.mark.usefixtures("transformer_engine")
@on_ranks(2)
def test_the_overlap_schedule_changes_no_bit_of_int8():
    def run(schedule):
        spec = functools.partial(gpt.ours, precision="int8_full", strategy="fused")
        trainer = gpt.make_trainer(spec, start() | gpt.BF16 | FUSED | schedule)
        loss = trainer.evaluate(gpt.batches(0))
        curve = gpt.train(trainer, [0])
        return {"loss": torch.tensor(loss), "curve": curve} | gpt.gradients(trainer)

    assert_same_bits(run(DELAYED), run({}))


@pytest.mark.usefixtures("transformer_engine")
@on_ranks(2)
def test_each_transfer_has_another_micro_batchs_work_beside_it():
    spec = functools.partial(gpt.ours, precision="int8", workspace_bytes=1 << 16)
    trainer = gpt.make_trainer(spec, start() | DELAYED | FUSED | {"num_layers": 1})
    (layer,), events, sizes = trainer.gpt.decoder.layers, [], {}
    all_to_all = GroupTransport.all_to_all

    def noting(event, function):
        return lambda *arguments: events.append(event) or function(*arguments)

    def transfer(transport, rows, sent, received, phase, call=0):
        handle = all_to_all(transport, rows, sent, received, phase, call)
        if call:  # and not a header
            events.append(f"start {phase}")
            sizes[phase] = rows.shape[1]
            handle.wait = noting(f"wait for {phase}", handle.wait)
        return handle

    GroupTransport.all_to_all = transfer
    layer.self_attention.register_forward_hook(lambda *_: events.append("attention"))
    layer.mlp.experts.backward_dw = noting("wgrad", layer.mlp.experts.backward_dw)
    gpt.train(trainer, [0])

    # The first micro-batch's backward, beside the second one's forward.
    events = events[events.index("start backward dispatch") :]
    waves = events.index("attention")
    assert waves > 1
    assert events[:waves] == ["start backward dispatch"] * waves
    assert events[waves + 1 : 7 * waves + 2] == [
        *["wait for backward dispatch", "start backward combine"] * waves,
        *["start forward dispatch"] * waves,
        "wgrad",
        *["wait for backward combine"] * waves,
        *["wait for forward dispatch", "start forward combine"] * waves,
    ]
    assert sizes["forward dispatch"] <= sizes["forward combine"] / 2  # int8, with ids and probs


@on_ranks(2)
def test_a_fault_under_the_overlap_schedule_raises_on_all_ranks():
    trainer = gpt.make_trainer(gpt.ours, start() | OVERLAP)
    failing = mock.patch(
        "moe_layer.engine.passes.ExpertsBackward.add", side_effect=MemoryError("full")
    )
    with failing if dist.get_rank() else nullcontext(), pytest.raises(Exception, match="full"):
        gpt.train(trainer, [0])


# CUDA graphs. A CPU has none, so these check the flow of data into and out of them.


class Capturable(TorchDispatchMode):
    """Refuses what a graph cannot hold: a read of values, a shape that they decide, a transfer."""

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        dynamic = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not dynamic & set(operator.tags), operator
        return operator(*arguments, **keywords or {})


@contextmanager
def capturing(layer):
    """Our part of a graph must also leave no state behind, which a replay would not renew."""
    parts = [vars(part) for mlp in gpt.our_layers(layer) for part in (mlp, mlp.token_dispatcher)]
    megatrons = dict.fromkeys(["fwd_execution_map", "valid_cudagraph_attrs"])
    before = [part | megatrons for part in parts]
    with (
        mock.patch.object(pairwise, "start", None),
        mock.patch.object(cuda_graphs, "_IS_GRAPH_CAPTURING", True),
    ):
        yield
    assert [part | megatrons for part in parts] == before


def guard_preprocess(layer):
    for ours in gpt.our_layers(layer):
        dispatcher = ours.token_dispatcher
        real = dispatcher.dispatch_preprocess

        def guarded(*arguments, real=real):
            with Capturable():
                return real(*arguments)

        dispatcher.dispatch_preprocess = guarded


def replay_by_capturing(model):
    """In the place of each of Transformer Engine's graphs, the code that it would capture."""

    def graph(layer, *arguments, is_first_microbatch=None, **keywords):
        with capturing(layer):
            outputs = layer._te_cuda_graph_capture(*arguments, **keywords)
        layer.replays += 1
        return tuple(output.clone() for output in outputs)

    for layer in model.decoder.layers:
        guard_preprocess(layer)
        graphs = layer.te_cuda_graphs if hasattr(layer, "te_cuda_graphs") else layer.cuda_graphs
        graphs.append(functools.partial(graph, layer))
        layer.replays, layer.current_microbatch = 0, 0


def graphs(scope, implementation="transformer_engine"):
    name = "cuda_graph_modules" if "cuda_graph_modules" in gpt.FIELDS else "cuda_graph_scope"
    return {"cuda_graph_impl": implementation, name: scope.split()}


SCOPES = {
    "attention": graphs("attn") | SHARED,
    "router": graphs("attn moe_router") | SHARED,
    "preprocess": graphs("attn moe_router moe_preprocess") | SHARED | LATENT,
    "shared overlap": graphs("moe_router moe_preprocess")
    | SHARED
    | {"moe_shared_expert_overlap": True},
    "overlap schedule": graphs("attn moe_router moe_preprocess") | SHARED | OVERLAP,
}


@pytest.mark.usefixtures("transformer_engine")
@pytest.mark.parametrize("scope", gpt.mostly_slow(SCOPES, "preprocess"))
@on_ranks(2)
def test_data_flows_through_scoped_graphs(scope):
    settings = start() | SCOPES[scope]
    trainer = gpt.make_trainer(gpt.ours, settings, transform=replay_by_capturing)
    plain = settings | graphs("", "none") | {"moe_shared_expert_overlap": False}
    gpt.assert_same_curves(gpt.train(trainer), gpt.train(gpt.make_trainer(stock_spec, plain)))
    assert [layer.replays for layer in trainer.gpt.decoder.layers] == [8, 8]


@pytest.mark.slow
@pytest.mark.usefixtures("transformer_engine")
@on_ranks(2)
def test_data_flows_through_megatrons_own_partial_graphs():
    def manager(config, layer=None, function_name=None, **_):
        if layer is None:  # a whole block's, which only inference calls
            return
        function = getattr(layer, function_name)

        def graph(*arguments, **keywords):
            with capturing(layer):
                replayed.add(function_name)
                return function(*arguments, **keywords)

        setattr(layer, function_name, graph)

    def with_partial_graphs(config):
        from megatron.core.transformer.transformer_layer import MoETransformerLayer

        spec = gpt.ours(config)
        for layer in spec.layer_specs:
            layer.module = MoETransformerLayer
        return spec

    settings, replayed = start() | SHARED, set()
    with mock.patch.object(cuda_graphs, "CudaGraphManager", manager):
        scope = graphs("moe_router moe_preprocess", "local")
        got = gpt.train(gpt.make_trainer(with_partial_graphs, settings | scope))
    gpt.assert_same_curves(got, gpt.train(gpt.make_trainer(stock_spec, settings)))
    assert replayed == {"_forward_mlp_router", "_forward_mlp_postprocess"}


@on_ranks(1)
def test_graphs_that_would_hold_the_experts_are_refused():
    layout = start(ep=1)
    for scope in (graphs(""), graphs("attn moe"), graphs("full_iteration", "local")):
        config = gpt.make_config(**layout)
        spec = gpt.ours(config).layer_specs[0].submodules.mlp
        vars(config).update(scope)
        with pytest.raises(ValueError, match=r"cuda_graph_impl=.*token counts on the host"):
            gpt.build(spec, config)


# Megatron-FSDP

FSDP = DISTRIBUTED | {
    "use_megatron_fsdp": True,
    "data_parallel_sharding_strategy": "optim_grads_params",
    "gradient_reduce_div_fusion": False,  # that is NCCL's
    "grad_reduce_in_fp32": False,  # that is DDP's, and the model is in fp32 anyway
}


@pytest.mark.usefixtures("either_modules")
@pytest.mark.parametrize(
    ("sharding", "ep"),
    [("optim_grads_params", 1), slow("optim_grads_params", 2), slow("optim_grads", 1)],
)
@on_ranks(2)
def test_fsdp_trains_like_stock(sharding, ep):
    settings = start(ep=ep) | SHARED
    fsdp.enable()
    ddp = FSDP | {"data_parallel_sharding_strategy": sharding}
    got = gpt.train(gpt.make_trainer(gpt.ours, settings, ddp))
    gpt.assert_same_curves(got, gpt.train(gpt.make_trainer(stock_spec, settings, ddp)))
    if ep == 1:  # with no replica of an expert, stock's own norm is another under FSDP
        gpt.assert_same_curves(got, gpt.train(gpt.make_trainer(stock_spec, settings)))


if MINOR > 16:  # which has neither of these

    @pytest.mark.usefixtures("transformer_engine")
    @on_ranks(2)
    def test_fsdp_gathers_the_experts_under_the_overlap_schedule():
        fsdp.enable()
        settings = start() | OVERLAP | SHARED
        got = gpt.train(gpt.make_trainer(gpt.ours, settings, FSDP))
        gpt.assert_same_curves(got, gpt.train(gpt.make_trainer(stock_spec, settings, FSDP)))

    @on_ranks(1)
    def test_the_second_version_of_fsdp_is_refused():
        from megatron.core.distributed.fsdp.src.megatron_fsdp.experimental.fully_shard import (
            _attach_mixin,
        )

        config = gpt.make_config(**start(ep=1))
        layer = gpt.build(gpt.ours(config).layer_specs[0].submodules.mlp, config)
        layer.set_layer_number(1)
        _attach_mixin(layer.experts)
        with pytest.raises(ValueError, match="megatron_fsdp_version=2"):
            layer(torch.randn(4, 2, 32))
