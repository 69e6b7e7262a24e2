"""`add_lora`'s adapters on their way to other programs."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from support.commands import PYTHON, run
from support.oracle import FP32_LIMIT, assert_same_bits, error
from support.tiny_models import tiny_model, tokens
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments

import moe_layer

load = AutoModelForCausalLM.from_pretrained


def adapt(model, rank=2, alpha=3):
    for factor in moe_layer.add_lora(model, rank, alpha):
        nn.init.normal_(factor, std=0.2)
    return model


@pytest.mark.parametrize("name", ["Mixtral", "GraniteMoe", "DeepseekV3", "GptOss", "Llama4Text"])
def test_peft_gives_the_same_logits_with_other_ranks_and_alphas_in_some_layers(name, tmp_path):
    model = tiny_model(name, "moe_layer_float", num_hidden_layers=4)
    adapt(model.model.layers[1], 2, 3), adapt(model.model.layers[3], 3, 0.7)
    moe_layer.export_adapters(model, tmp_path)
    wanted, plain = model(tokens()).logits, tiny_model(name, num_hidden_layers=4)
    assert error(plain(tokens()).logits, wanted) > 0.01
    assert error(PeftModel.from_pretrained(plain, tmp_path)(tokens()).logits, wanted) < FP32_LIMIT
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], len(config["target_parameters"])) == (2, 3, 4)


@pytest.mark.parametrize("name", ["Mixtral", "GraniteMoe", "GptOss", "Llama4Text"])
def test_a_saved_model_keeps_its_adapters_for_any_implementation(name, tmp_path):
    model = tiny_model(name, "moe_layer_float")
    adapt(model.model.layers[1], 3, 0.7)
    wanted = model(tokens()).logits
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    ours, report = load(
        tmp_path, experts_implementation="moe_layer_float", output_loading_info=True
    )
    assert not any(report.values())
    assert_same_bits(ours.state_dict(), model.state_dict())
    assert torch.equal(ours(tokens()).logits, wanted)
    assert (
        error(load(tmp_path, experts_implementation="eager")(tokens()).logits, wanted) < FP32_LIMIT
    )
    decoder = AutoModel.from_pretrained(tmp_path, experts_implementation="moe_layer_float")
    assert error(model.lm_head(decoder(tokens())[0]), wanted) < FP32_LIMIT

    moe_layer.merge_lora(ours)
    ours.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("adapter*"))
    assert error(load(tmp_path)(tokens()).logits, wanted) < FP32_LIMIT


def test_restored_adapters_are_trained_on_and_an_export_replaces_them(tmp_path):
    adapt(tiny_model("Mixtral", "moe_layer_float")).save_pretrained(tmp_path / "whole")
    model = load(tmp_path / "whole", experts_implementation="moe_layer_float").requires_grad_(False)
    with pytest.raises(ValueError, match="loaded with adapters of rank 2 and alpha 3"):
        moe_layer.add_lora(model, 2)
    factors = moe_layer.add_lora(model, 2, 3)
    assert len(factors) == 8
    assert all(factor.requires_grad and factor.any() for factor in factors)
    factors[1].data *= 2
    moe_layer.export_adapters(model, tmp_path / "adapters")
    again = load(tmp_path / "adapters", experts_implementation="moe_layer_float")
    assert error(again(tokens()).logits, model(tokens()).logits) < FP32_LIMIT


def test_adapters_over_experts_that_are_loaded_and_saved_in_int8(tmp_path):
    tiny_model("Mixtral").save_pretrained(tmp_path / "base")
    int8 = {"quantization_config": {"quant_method": "moe_layer"}}
    model = adapt(load(tmp_path / "base", **int8))
    model.save_pretrained(tmp_path / "whole")
    assert torch.equal(load(tmp_path / "whole")(tokens()).logits, model(tokens()).logits)
    moe_layer.export_adapters(model, tmp_path / "adapters")
    again = load(tmp_path / "adapters", **int8)
    assert error(again(tokens()).logits, model(tokens()).logits) < FP32_LIMIT


def test_adapters_are_never_left_out_in_silence(tmp_path):
    model = adapt(tiny_model("GptOss", "moe_layer"))
    model.save_pretrained(tmp_path)
    (tmp_path / "adapter_model.safetensors").unlink(), (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(ValueError, match="saved with add_lora's adapters"):
        load(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")  # as release 0.1.0 saved it
    with pytest.warns(UserWarning, match="loaded without them; call add_lora"):
        load(tmp_path, experts_implementation="moe_layer")

    wrapped = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    with pytest.warns(UserWarning, match="PEFT saves only its own.*export_adapters"):
        wrapped.save_pretrained(tmp_path / "attention")
    moe_layer.export_adapters(wrapped, tmp_path / "experts")
    again = PeftModel.from_pretrained(tiny_model("GptOss", "moe_layer"), tmp_path / "experts")
    assert error(again(tokens()).logits, wrapped(tokens()).logits) < FP32_LIMIT


def test_a_trainer_resumes_from_its_checkpoint_with_the_adapters_and_their_alpha(tmp_path):
    def trained(alpha, **resume):
        model = tiny_model("Mixtral", "moe_layer").requires_grad_(False)
        moe_layer.freeze(model, release=True)
        torch.manual_seed(alpha)
        moe_layer.add_lora(model, 2, alpha)
        arguments = TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, learning_rate=0.05, use_cpu=True, disable_tqdm=True
        )
        data = [{"input_ids": row, "labels": row} for row in tokens(16)]
        Trainer(model, arguments, train_dataset=data).train(**resume)
        return model(tokens()).logits

    wanted = trained(3)
    assert torch.equal(trained(5, resume_from_checkpoint=str(tmp_path / "checkpoint-2")), wanted)


WITHOUT_MOE_LAYER = """
import sys, torch
sys.modules["moe_layer"] = None
from peft import PeftModel
from transformers import AutoModelForCausalLM as Model
batch, wanted = torch.load("results")
exported = PeftModel.from_pretrained(Model.from_pretrained("base"), "adapters")
for model in (exported, Model.from_pretrained("whole")):
    torch.testing.assert_close(model(batch).logits, wanted, atol=1e-4, rtol=0)
"""


@pytest.mark.slow
def test_a_program_without_moe_layer_gives_the_same_logits(tmp_path):
    model = tiny_model("Qwen3Moe", "moe_layer_float")
    model.save_pretrained(tmp_path / "base")
    adapt(model).save_pretrained(tmp_path / "whole")
    moe_layer.export_adapters(model, tmp_path / "adapters")
    torch.save((tokens(), model(tokens()).logits), tmp_path / "results")
    run(*PYTHON, "-c", WITHOUT_MOE_LAYER, cwd=tmp_path)
