"""examples/finetune.py, run as a program on a tiny Granite."""

import gzip
import json
import re
import shutil

import pytest
import torch
from common import corpus, output, pretrained_folder
from common.stochastic_adam import CHUNK, StochasticAdam
from support.commands import PYTHON, ROOT, forked, mpiexec, run
from support.oracle import error
from support.ranks import gather, on_ranks
from support.tiny_models import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

FINETUNE = ROOT / "examples" / "finetune.py"
WORDS = [f"w{index}" for index in range(64)]
LOAD_PLAINLY = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
model, report = AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
assert not any(report.values()) and "moe_layer" not in sys.modules
ids = AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt").input_ids
print(model(ids, labels=ids).loss.item())
"""
# No file can outgrow the first argument, as if the disk were full.
WITH_SMALL_FILES = """
import os, resource, runpy, sys
from mpi4py import MPI  # first, since its shared memory is a file too
resource.setrlimit(resource.RLIMIT_FSIZE, [int(sys.argv.pop(1))] * 2)
sys.dont_write_bytecode = True
sys.path.insert(0, os.path.dirname(sys.argv[1]))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "model")
    tiny_model("GraniteMoe").save_pretrained(folder / "model")
    (folder / "text").write_text(" ".join(WORDS[:8] * 60), "utf-16")
    return folder


def finetune(launcher, folder, *arguments, status=0):
    shared = "--model", folder / "model", "--data", folder / "text", "--dtype", "float32"
    return run(*launcher, FINETUNE, *shared, "--context", 16, *arguments, status=status)


def losses(done):
    return [float(loss) for loss in re.findall(r"validation loss[a-z ]*: (\S+)", done.stdout)]


def changed(folder, out):
    before, after = (
        AutoModelForCausalLM.from_pretrained(f).state_dict() for f in (folder / "model", out)
    )
    return {name for name in before if not torch.equal(before[name], after[name])}


def test_adapters_on_two_ranks_learn_and_plain_transformers_loads_the_result(folder, tmp_path):
    before, after = losses(
        finetune(forked(2), folder, "--steps", 30, "--lr", 0.01, "--out", tmp_path)
    )
    assert after < before / 2
    names = changed(folder, tmp_path)
    assert len(names) == 4
    assert all(".experts." in name for name in names)
    plain = run(*PYTHON, "-c", LOAD_PLAINLY, tmp_path, " ".join((WORDS[:8] * 3)[:17]))
    assert float(plain.stdout) == pytest.approx(after, rel=0.02)


def test_full_training_of_the_last_layer_is_the_same_on_one_and_two_ranks(folder, tmp_path):
    options = "--method", "full", "--layers", 1, "--steps", 5, "--lr", 0.01, "--precision", "float"
    metrics = tmp_path / "new" / "metrics.jsonl"
    alone = losses(finetune(forked(), folder, *options, "--out", tmp_path, "--metrics", metrics))
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert [each["step"] for each in steps] == [1, 2, 3, 4, 5]
    text = torch.arange(8).repeat(54)
    first = corpus.random_windows(text, 2, 17, torch.Generator().manual_seed(0))
    untrained = AutoModelForCausalLM.from_pretrained(folder / "model")
    assert steps[0]["loss"] == pytest.approx(untrained(first, labels=first).loss.item(), rel=1e-5)
    assert alone[1] < alone[0]
    assert losses(finetune(forked(2), folder, *options, "--no-save")) == pytest.approx(
        alone, rel=1e-3
    )
    assert {name.split(".")[2] for name in changed(folder, tmp_path)} == {"1"}


def test_adapters_train_llama4s_experts(folder, tmp_path):
    model, out = shutil.copytree(folder / "model", tmp_path / "model"), tmp_path / "out"
    tiny_model("Llama4Text").save_pretrained(model)
    options = "--model", model, "--steps", 5, "--lr", 0.01, "--out", out
    before, after = losses(finetune(forked(), folder, *options))
    assert after < before
    assert {name.split(".")[-2] for name in changed(tmp_path, out)} == {"experts"}


@pytest.mark.parametrize("ranks", [1, 2])
def test_full_training_in_bf16_moves_the_weights_as_far_as_in_float32(folder, tmp_path, ranks):
    def update(dtype):
        options = "--method", "full", "--steps", 20, "--precision", "float", "--dtype", dtype
        finetune(forked(ranks), folder, *options, "--out", tmp_path / dtype)
        before, after = (
            AutoModelForCausalLM.from_pretrained(f, dtype=dtype).state_dict()
            for f in (folder / "model", tmp_path / dtype)
        )
        return {name: after[name].double() - before[name] for name in before}

    got, wanted = update("bfloat16"), update("float32")
    for kind in (".experts.", ".self_attn."):
        names = [name for name in got if kind in name]
        along = sum((got[name] * wanted[name]).sum() for name in names)
        assert along / sum(wanted[name].square().sum() for name in names) > 0.85


def test_stochastic_adam_follows_adam_in_weights_and_moments():
    """The gradient fades, so the second moment must decay by a thousandth at a time."""
    start, gradient = torch.randn(2, 4096).bfloat16()
    ours, exact = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.float())
    optimizers = StochasticAdam([ours], 2e-4), torch.optim.Adam([exact], 2e-4)
    for step in range(300):
        ours.grad = gradient if step < 10 else gradient / 64
        exact.grad = ours.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    got, wanted = (weight.detach() - start.float() for weight in (ours, exact))
    assert (got * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.1)
    state, exact_state = optimizers[0].state[ours], optimizers[1].state[exact]
    assert state["square"].dtype == state["mean"].dtype == torch.bfloat16
    assert error(state["square"], exact_state["exp_avg_sq"]) < 0.06
    assert error(state["mean"], exact_state["exp_avg"]) < 0.02


@on_ranks(2)
def test_stochastic_adam_keeps_replicas_equal_beside_uneven_shards():
    mesh, ones = init_device_mesh("cpu", (2,)), torch.ones(3, CHUNK, dtype=torch.bfloat16)
    shared_out = torch.nn.Parameter(distribute_tensor(ones, mesh, [Shard(0)]))
    replicated, wide = torch.nn.Parameter(ones.clone()), torch.nn.Parameter(torch.ones(5))
    optimizer = StochasticAdam([shared_out, replicated, wide], 1e-4)
    torch.manual_seed(torch.distributed.get_rank())
    for _ in range(3):
        for parameter in (shared_out, replicated, wide):
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
    assert torch.equal(*gather(replicated))
    for weight in (shared_out.full_tensor(), replicated, wide):
        assert (1 - weight.double()).mean().item() == pytest.approx(3e-4, rel=0.03)


@pytest.mark.parametrize(
    ("ranks", "options", "message"),
    [
        (2, "--steps 3 --lr 1e30", "diverged at step 2"),
        (1, "--steps 1 --lr 1e30", "diverged in its last step"),
        (2, "--steps 3 --lr 3 --method full", "validation loss rose"),
    ],
)
def test_a_diverged_run_leaves_the_earlier_model(folder, tmp_path, ranks, options, message):
    out = shutil.copytree(folder / "model", tmp_path / "out")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    done = finetune(forked(ranks), folder, *options.split(), "--out", out, status=1)
    assert done.stderr.count(message) == 1
    assert "Traceback" not in done.stderr
    assert {path.name: path.read_bytes() for path in out.iterdir() if path.is_file()} == before
    assert (out / "diverged" / "model.safetensors").exists() == ("rose" in message)


@pytest.mark.parametrize("option", ["--out", "--metrics"])
def test_an_unwritable_path_is_found_before_the_model_is_loaded(folder, tmp_path, option):
    weightless = shutil.copytree(folder / "model", tmp_path / "model")
    (weightless / "model.safetensors").unlink()
    options = "--model", weightless, "--out", tmp_path / "out", option, folder / "text" / "below"
    (line,) = finetune(forked(), folder, *options, status=1).stderr.splitlines()
    assert f"cannot write {folder / 'text' / 'below'}" in line


@on_ranks(1)
def test_a_log_whose_folder_is_gone_is_not_begun_again(tmp_path):
    output.log(tmp_path / "run" / "log", [{"step": 1}], afresh=True)
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(SystemExit):
        output.log(tmp_path / "run" / "log", [{"step": 2}])
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_save_that_fails_is_told_once_and_leaves_the_earlier_model(folder, tmp_path):
    out = shutil.copytree(folder / "model", tmp_path / "out")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    (tmp_path / "limited.py").write_text(WITH_SMALL_FILES)
    launcher = [*mpiexec(2), tmp_path / "limited.py", len(before["model.safetensors"]) // 2]
    done = finetune(launcher, folder, "--steps", 1, "--out", out, status=1)
    assert done.stderr.count("error: cannot write") == 1
    assert "File too large" in done.stderr
    assert "Traceback" not in done.stderr
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def test_too_little_room_is_found_before_training(tmp_path):
    with pytest.raises(OSError, match=r"needs 4,000,000,000\.0 MB"):
        pretrained_folder.check_room(tmp_path, [torch.empty(10**8, 10**7, device="meta")])


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"w1 w2", "has 2 tokens and needs 170"), (b"caf\xe9", "save it as UTF-8")],
)
def test_bad_data_gets_one_line(folder, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    done = finetune(
        forked(), folder, "--data", tmp_path / "text", "--out", tmp_path / "out", status=1
    )
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not (tmp_path / "out").exists()


# Ends the run as a power cut would, in its fourth step.
CUT_SHORT = f"""
import itertools, os, runpy
from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)
register_optimizer_step_post_hook(lambda *_: next(steps) == 4 and os._exit(9))
runpy.run_path({str(FINETUNE)!r}, run_name="__main__")
"""
slow = pytest.mark.slow


def with_dropout(folder, tmp_path):
    """The options of a run of five steps on gzipped JSON Lines."""
    model = shutil.copytree(folder / "model", tmp_path / "model")
    tiny_model("GraniteMoe", attention_dropout=0.2).save_pretrained(model)
    records = (json.dumps({"text": " ".join(WORDS[i : i + 9])}) + "\n" for i in range(50))
    (tmp_path / "data.jsonl.gz").write_bytes(gzip.compress("".join(records).encode()))
    data = "--data", tmp_path / "data.jsonl.gz", "--context", 16
    return "--model", model, *data, "--steps", 5, "--lr", 0.003


def cut_short(ranks, tmp_path, *options):
    (tmp_path / "cut.py").write_text(CUT_SHORT)
    places = "--out", tmp_path / "out", "--metrics", tmp_path / "metrics"
    run(*forked(ranks), tmp_path / "cut.py", *options, *places, "--save-every", 2, status=9)
    assert len((tmp_path / "metrics").read_text().splitlines()) == 3
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("ranks", "method", "dtype"),
    [
        (1, "lora", "float32"),
        pytest.param(2, "lora", "bfloat16", marks=slow),
        pytest.param(1, "full", "bfloat16", marks=slow),
        pytest.param(2, "full", "bfloat16", marks=slow),
        pytest.param(2, "full", "float32", marks=slow),
    ],
)
def test_a_resumed_run_writes_the_bytes_of_an_unbroken_one(folder, tmp_path, ranks, method, dtype):
    options = *with_dropout(folder, tmp_path), "--method", method, "--dtype", dtype
    whole = tmp_path / "whole"
    run(*forked(ranks), FINETUNE, *options, "--out", whole, "--metrics", whole / "metrics")
    out = cut_short(ranks, tmp_path, *options)
    assert "2/5" in run(*forked(ranks), FINETUNE, "--resume", "--out", out).stderr
    assert (tmp_path / "metrics").read_text() == (whole / "metrics").read_text()
    assert (out / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    (index,) = out.glob("checkpoint/*/index.json")
    assert all("lora" in name for name in json.loads(index.read_text())) == (method == "lora")


@slow
def test_a_run_resumes_on_other_ranks_but_not_with_other_options(folder, tmp_path):
    options = *with_dropout(folder, tmp_path), "--method", "full", "--precision", "float"
    options += "--dtype", "float32"
    wanted = losses(run(*forked(), FINETUNE, *options, "--no-save"))
    out = cut_short(2, tmp_path, *options)
    for arguments, message in [
        (["--out", tmp_path], "only a run with --save-every"),
        (["--data", folder / "text"], "another text"),
        (["--layers", 1], "has no --layers"),
        (["--steps", 1], "is at step 2"),
        (["--adapters-only"], "needs --method lora"),
    ]:
        done = run(*forked(), FINETUNE, "--resume", "--out", out, *arguments, status=1)
        (line,) = done.stderr.splitlines()
        assert message in line
    got = losses(run(*forked(), FINETUNE, "--resume", "--out", out))
    assert got == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_adapters_alone_give_plain_peft_the_trained_model(folder, tmp_path, ranks):
    from peft import PeftModel

    options = "--steps", 10, "--lr", 0.01, "--precision", "float", "--out", tmp_path
    before, after = losses(finetune(forked(ranks), folder, *options, "--adapters-only"))
    written = {path.name for path in tmp_path.iterdir()}
    assert written == {"adapter_config.json", "adapter_model.safetensors"}
    base = AutoModelForCausalLM.from_pretrained(folder / "model")
    window = torch.arange(8).repeat(3)[None, :17]
    assert after < 0.9 * before
    loss = PeftModel.from_pretrained(base, tmp_path)(window, labels=window).loss
    assert loss.item() == pytest.approx(after, abs=1e-4)
    with pytest.raises(ValueError, match="holds adapters"):
        pretrained_folder.check_unmixed(tmp_path, adapters_only=False)
    with pytest.raises(ValueError, match="holds a model"):
        pretrained_folder.check_unmixed(folder / "model", adapters_only=True)
