"""examples/train_megatron.py, and the examples' choice of optimizer."""

import json
import sys

import pytest
import torch
from common import nvidia_apex
from support.commands import PYTHON, run, torchrun

pytestmark = pytest.mark.megatron
EXAMPLE = "examples/train_megatron.py"


@pytest.mark.slow
def test_stock_and_ours_learn_alike_beside_an_unrelated_apex(tmp_path):
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex" / "__init__.py").write_text("raise SystemExit('a web toolkit was imported')")
    curves = {}
    for layer in ("stock", "ours"):
        options = "--layer", layer, "--steps", 8, "--out", tmp_path / layer
        done = run(*torchrun(2), EXAMPLE, *options, PYTHONPATH=str(tmp_path))
        assert "validation loss: " in done.stdout
        lines = (tmp_path / layer / "metrics.jsonl").read_text().splitlines()
        curves[layer] = [json.loads(line)["loss"] for line in lines]
    assert len(curves["ours"]) == 8
    assert curves["ours"][-1] < curves["ours"][0] - 1
    assert curves["ours"] != curves["stock"]
    assert curves["ours"] == pytest.approx(curves["stock"], rel=0.01)


def test_a_missing_file_gets_one_line(tmp_path):
    done = run(*PYTHON, EXAMPLE, "--data", tmp_path / "none.txt", "--out", tmp_path, status=1)
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: cannot read ")


@pytest.mark.parametrize("lacking", [None, "apex/optimizers/fused_adam.py", "amp_C.py", "a GPU"])
def test_fused_adam_is_taken_only_from_a_working_nvidia_apex(lacking, tmp_path, monkeypatch):
    """The package here has only the layout of NVIDIA's."""
    files = {
        "apex/__init__.py": "",
        "apex/optimizers/__init__.py": "from .fused_adam import FusedAdam",
        "apex/optimizers/fused_adam.py": "from torch.optim import Adam\nclass FusedAdam(Adam): ...",
        "amp_C.py": "",
    }
    (tmp_path / "apex" / "optimizers").mkdir(parents=True)
    for name in files.keys() - {lacking}:
        (tmp_path / name).write_text(files[name])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: lacking != "a GPU")
    try:
        optimizer = nvidia_apex.adamw([torch.zeros(1, requires_grad=True)], lr=0.1)
    finally:
        for name in ("apex", "apex.optimizers", "apex.optimizers.fused_adam"):
            sys.modules.pop(name, None)
    assert type(optimizer).__name__ == ("AdamW" if lacking else "FusedAdam")
