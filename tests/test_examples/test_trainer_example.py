"""examples/train_trainer.py, run as a program."""

import json
import re

import pytest
from safetensors.torch import load_file
from support.commands import ROOT, forked, run, torchrun

EXAMPLE = ROOT / "examples" / "train_trainer.py"


@pytest.mark.slow
def test_two_ranks_learn_and_one_resumes(tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text(f"{json.dumps({'text': 'The café lists crêpes.'})}\n" * 100)

    def loss(launcher, *arguments):
        done = run(*launcher, EXAMPLE, "--data", data, "--out", tmp_path, *arguments)
        return float(re.search(r"validation loss: (\S+)", done.stdout)[1])

    first = loss(torchrun(2), "--steps", 6)
    assert first < 3  # an untrained model has 5.5
    assert len(load_file(tmp_path / "model.safetensors")["blocks.0.moe.experts.down_proj"]) == 8
    assert loss(forked(), "--steps", 9, "--resume") < first
