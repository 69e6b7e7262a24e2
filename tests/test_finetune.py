"""examples/finetune.py, run as a program on a tiny Granite."""

import json
import re
import shutil

import corpus
import pretrained_folder
import pytest
import torch
from support.commands import PYTHON, ROOT, forked, mpiexec, run
from support.tiny_models import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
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
        pretrained_folder.check_room(tmp_path, torch.nn.Linear(10**8, 10**7, False, "meta"))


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
