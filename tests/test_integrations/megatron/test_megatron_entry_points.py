"""The ways in: spec functions, hybrid stacks, subclasses, `--spec` and the launcher."""

import contextlib
import functools
import inspect
import json
import logging
import pkgutil
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import yaml
from common import megatron_gpt
from common.megatron_gpt import stock_spec
from megatron.core import pipeline_parallel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_layer_local_spec,
)
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.moe.moe_layer import MoELayer
from support import gpt
from support.commands import run, torchrun
from support.gpt import GROUPED, SHARED
from support.oracle import error
from support.packings import Packings
from support.ranks import on_ranks

from moe_layer.engine.options import Options
from moe_layer.integrations import megatron_lm
from moe_layer.integrations.megatron import float_layer_spec, layer_spec, use_moe_layer

pytestmark = pytest.mark.megatron
BLOCK_SPEC = functools.partial(get_gpt_decoder_block_spec, use_transformer_engine=False)


def precisions(model):
    return [layer._options.precision for layer in gpt.our_layers(model)]


def log_lines():
    lines, logger = [], logging.getLogger("moe_layer")
    logger.setLevel(logging.INFO)
    logger.addHandler(SimpleNamespace(level=0, handle=lambda line: lines.append(line.getMessage())))
    return lines


@on_ranks(1)
def test_a_spec_function_gives_a_function_of_the_same_signature():
    for function in (stock_spec, BLOCK_SPEC):
        ours = use_moe_layer(function, precision="int8_full")
        assert inspect.signature(ours) == inspect.signature(function)
        assert precisions(gpt.make_trainer(ours, gpt.start()).gpt) == ["int8_full"] * 2
    again = use_moe_layer(ours, precision="float")
    assert precisions(gpt.make_trainer(again, gpt.start()).gpt) == ["float"] * 2


@pytest.mark.usefixtures("transformer_engine")
@on_ranks(1)
def test_a_spec_function_survives_bridges_run_config():
    from megatron.bridge.utils.yaml_utils import safe_yaml_representers

    def read_back(node):
        """As Bridge's `instantiate`, which needs packages that the tests lack."""
        if not isinstance(node, dict) or "_target_" not in node:
            return node
        target = pkgutil.resolve_name(node["_target_"])
        keywords = {key: read_back(value) for key, value in node.items() if key[0] != "_"}
        arguments = map(read_back, node.get("_args_", ()))
        return functools.partial(target, *arguments, **keywords) if "_partial_" in node else target

    def stored(function):
        with safe_yaml_representers():
            return read_back(yaml.safe_load(yaml.safe_dump(use_moe_layer(function, rotate=False))))

    for function in (stored(BLOCK_SPEC), stored(stock_spec)):
        assert {"vp_stage", "pp_rank"} <= set(inspect.signature(function).parameters)
        make_spec = functools.partial(function, vp_stage=None, pp_rank=0)
        layers = gpt.our_layers(gpt.make_trainer(make_spec, gpt.start()).gpt)
        assert [layer._options.rotate for layer in layers] == [False, False]
    assert stored(hybrid_stack_spec)("a provider").module is hybrid_stack_spec().module


def test_a_spec_without_experts_is_not_passed_silently():
    with pytest.warns(UserWarning, match="found no MoELayer in this spec, so it stays stock"):
        use_moe_layer(get_gpt_layer_local_spec())
    with pytest.warns(UserWarning, match="found no MoELayer"):
        use_moe_layer(get_gpt_layer_local_spec)()


@on_ranks(2)
def test_one_line_says_which_layers_are_ours():
    lines, settings = log_lines(), {"num_layers": 4, "moe_layer_freq": [0, 1, 1, 1]}
    make_spec = functools.partial(gpt.ours, precision=lambda n: "float" if n == 4 else "int8")
    gpt.train(gpt.make_trainer(make_spec, gpt.start(ep=2) | settings), range(2))
    line = "moe_layer runs the experts of layers 2, 3 in int8; 4 in float"
    assert lines == ([] if dist.get_rank() else [line])


def hybrid_stack_spec():
    if find_spec("megatron.core.models.hybrid"):
        from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec as spec
    else:
        from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec as spec
    return spec


def hybrid_model(config, spec, vocab_size, max_sequence_length, mtp_block_spec, **stages):
    """Attention and experts in turn. Mamba's own layers need a GPU."""
    if find_spec("megatron.core.models.hybrid"):
        from megatron.core.models.hybrid.hybrid_model import HybridModel as Model

        pattern = {"hybrid_layer_pattern": "*E*E"}
    else:
        from megatron.core.models.mamba import MambaModel as Model

        pattern = {"hybrid_override_pattern": "*E*E"}
    model = Model(config, spec, vocab_size, max_sequence_length, **pattern, **stages)
    model.forward = lambda *inputs, labels, loss_mask: Model.forward(model, *inputs, labels=labels)
    return model


@pytest.mark.slow
@pytest.mark.usefixtures("transformer_engine")
@on_ranks(2)
def test_a_hybrid_stack_trains_like_stock_by_its_spec_and_by_the_launcher(tmp_path):
    megatron_gpt.GPTModel = hybrid_model
    settings = gpt.start(ep=2) | GROUPED | SHARED | {"num_layers": 4, "moe_latent_size": 16}

    def train(spec):
        trainer = gpt.make_trainer(lambda _: spec, settings)
        return gpt.train(trainer), precisions(trainer.gpt)

    wanted, none = train(hybrid_stack_spec())
    results = [train(use_moe_layer(hybrid_stack_spec(), precision="float"))]
    launch(tmp_path, "--precision", "float")
    for got, layers in [*results, train(hybrid_stack_spec())]:
        gpt.assert_same_curves(got, wanted)
        assert (none, layers) == ([], ["float"] * 2)


@on_ranks(2)
def test_a_subclass_keeps_its_own_steps_around_our_stages():
    class Scaled(MoELayer):
        def shared_experts_compute(self, hidden_states):
            return super().shared_experts_compute(3 * hidden_states)

        def postprocess(self, output, shared):
            return super().postprocess(2 * output, shared)

    config, x = gpt.make_config(**gpt.start(ep=2), **SHARED), torch.randn(8, 2, 32)
    usual = stock_spec(config).layer_specs[0].submodules.mlp
    parts = (
        usual.keywords["submodules"] if isinstance(usual, functools.partial) else usual.submodules
    )
    spec, outputs = ModuleSpec(Scaled, submodules=parts), []
    for chosen in (spec, use_moe_layer(spec, precision="float")):
        gpt.seed()
        layer = gpt.build(chosen, config)
        layer.set_layer_number(1)
        outputs.append(layer(x)[0])
    assert isinstance(layer, Scaled)
    assert gpt.our_layers(layer)
    assert error(*outputs) < 1e-5


@pytest.mark.usefixtures("transformer_engine")
@on_ranks(2)
def test_tokens_per_expert_reach_megatrons_hook():
    def counts(make_spec, **layout):
        trainer, seen = gpt.make_trainer(make_spec, gpt.start(**layout) | GROUPED | dispatcher), []
        for layer in trainer.gpt.decoder.layers:
            layer.mlp.experts.linear_fc1.register_forward_hook(
                lambda _, arguments, __: seen.append(list(arguments[1]))
            )
        gpt.train(trainer, [0])
        return seen

    for layout, kind in (({"ep": 2}, "alltoall"), ({"tp": 2}, "allgather")):
        dispatcher = {"moe_token_dispatcher_type": kind}
        assert counts(gpt.ours, **layout) == counts(stock_spec, **layout) != []


def set_megatron_lm_arguments(**arguments):
    module = SimpleNamespace(_GLOBAL_ARGS=SimpleNamespace(**arguments))
    sys.modules["megatron.training.global_vars"] = module


@on_ranks(1)
def test_flags_of_megatron_lm_that_would_do_nothing_are_refused():
    layout = gpt.start()
    set_megatron_lm_arguments(save_activations_interval=10)
    with pytest.raises(ValueError, match="cannot honour --save-activations-interval"):
        gpt.make_trainer(gpt.ours, layout)
    module = "moe_layer.integrations.megatron"
    set_megatron_lm_arguments(use_checkpoint_args=True, spec=[module, "layer_spec"])
    sys.argv = ["pretrain_gpt.py", "--spec", module, "float_layer_spec", "--use-checkpoint-args"]
    with pytest.raises(ValueError, match=r"has replaced --spec \S* float_layer_spec"):
        gpt.make_trainer(lambda _: layer_spec, layout)
    set_megatron_lm_arguments(use_checkpoint_args=True, spec=[module, "float_layer_spec"])
    assert precisions(gpt.make_trainer(lambda _: float_layer_spec, layout).gpt) == ["float"] * 2


def launch(folder, *options):
    """Runs a script that does nothing. This process then goes on in its place."""
    script = folder / f"script{dist.get_rank()}.py"
    script.write_text("import sys\nassert sys.argv[1:] == ['--precision', 'its own']")
    sys.argv = ["launcher", *options, str(script), "--precision", "its own"]
    megatron_lm.main()
    megatron_gpt.get_forward_backward_func = pipeline_parallel.get_forward_backward_func
    megatron_gpt.reuse_packed_weights = contextlib.nullcontext


@on_ranks(2)
def test_the_launcher_reaches_multi_token_prediction_and_packs_once(tmp_path):
    lines, settings = log_lines(), gpt.start(ep=2) | {"mtp_num_layers": 1}
    launch(tmp_path, "--precision", "int8_full", "--strategy", "mc2", "--no-rotate")
    trainer = gpt.make_trainer(stock_spec, settings)
    with Packings() as packings:
        gpt.train(trainer, range(2))
    options = [layer._options for layer in gpt.our_layers(trainer.gpt)]
    assert [(o.precision, o.strategy, o.rotate) for o in options] == [
        ("int8_full", "mc2", False)
    ] * 3
    steps, layers = 2, 3
    assert packings.count == steps * layers * 4  # two projections, and their transposes
    line = "moe_layer runs the experts of layers 1, 2, MTP 1 in int8_full"
    assert lines == ([] if dist.get_rank() else [line])

    overridden = gpt.make_trainer(lambda _: float_layer_spec, gpt.start(ep=2))
    assert precisions(overridden.gpt) == ["int8_full"] * 2
    dense = {"num_moe_experts": None, "moe_ffn_hidden_size": None}
    with pytest.raises(ValueError, match="nothing to replace in this model"):
        gpt.train(gpt.make_trainer(stock_spec, gpt.start() | dense))


def test_the_launcher_has_every_option_and_names_bad_ones(capsys):
    assert set(Options._fields) < set(vars(megatron_lm.make_parser().parse_args(["script.py"])))
    for arguments, message in [
        (["none.py"], "there is no file none.py"),
        (["--precision", "fp8", __file__], "invalid choice: 'fp8'"),
        (["--workspace-bytes", "0", __file__], "workspace_bytes must be"),
        (["--batch-invariant", "--precision", "float", __file__], "batch_invariant"),
    ]:
        with mock.patch.object(sys, "argv", ["launcher", *arguments]), pytest.raises(SystemExit):
            megatron_lm.main()
        assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_torchrun_puts_our_layer_into_a_stock_script(tmp_path):
    script = "examples/train_megatron.py", "--steps", 2, "--layer"
    launcher = "-m", megatron_lm.__name__, "--precision", "int8_full"
    done = run(*torchrun(2), *launcher, *script, "stock", "--out", tmp_path / "launched")
    run(*torchrun(2), *script, "ours", "--precision", "int8_full", "--out", tmp_path / "ours")
    assert "validation loss" in done.stdout
    launched, ours = (
        [json.loads(line)["grad_norm"] for line in (tmp_path / name / "metrics.jsonl").open()]
        for name in ("launched", "ours")
    )
    assert launched == ours
