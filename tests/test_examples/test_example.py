"""examples/train.py, run as a program."""

import json
import re
import runpy
import shutil
import sys
from unittest import mock

import pytest
from common import corpus
from support.commands import PYTHON, ROOT, forked, mpiexec, run, torchrun

from moe_layer import checkpoint

TRAIN = ROOT / "examples" / "train.py"
TEXT = "The naïve café's menu\nlists crêpes.\n" * 40


def train(launcher, out, *arguments):
    done = run(*launcher, TRAIN, "--out", out, *arguments)
    metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return done, metrics, float(re.search(r"validation loss: (\S+)", done.stdout)[1])


@pytest.mark.slow
def test_two_ranks_learn_english_in_200_steps(tmp_path):
    done, metrics, validation_loss = train(torchrun(2), tmp_path, "--steps", 200)
    assert [row["step"] for row in metrics] == list(range(1, 201))
    assert all(row["tokens_per_second"] > 0 for row in metrics)
    assert metrics[0]["loss"] > 5
    assert max(validation_loss, metrics[-1]["loss"]) < 2.3
    assert "back end: cpu (" in done.stdout
    assert "200/200" in done.stderr
    assert len(done.stdout.partition("sample:\n")[2]) > 100
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_launcher_layout_and_strategy_leave_the_losses_alone(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    shared = "--steps", 4, "--precision", "float", "--data", tmp_path / "text"
    lending = "--borrow-experts", 2, "--ranks-per-node", 2, "--link-gbps", 1e6
    _, sharded, first = train(mpiexec(2), tmp_path / "a", *shared, "--strategy", "fused", *lending)
    _, replicated, second = train(forked(2), tmp_path / "b", *shared, "--ep", 1)
    losses = [[row["loss"] for row in metrics] for metrics in (sharded, replicated)]
    assert [*losses[0], first] == pytest.approx([*losses[1], second], rel=1e-4)


# Ends the run as a power cut would, just before its second save.
CUT_SHORT = f"""
import os, runpy, sys
from moe_layer import checkpoint

sys.path.insert(0, {str(TRAIN.parent)!r})
save = checkpoint.save
checkpoint.save = lambda *a, **k: os._exit(9) if len(k["extra"]["metrics"]) > 2 else save(*a, **k)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture(scope="module")
def cut_short(tmp_path_factory):
    """The options and the folder of a run that logged four of its five steps, and saved two."""
    folder = tmp_path_factory.mktemp("run")
    (folder / "text").write_text(TEXT)
    options = "--steps", 5, "--save-every", 2, "--precision", "float", "--data", folder / "text"
    run(*PYTHON, "-c", CUT_SHORT, TRAIN, "--out", folder / "out", *options, status=9)
    assert len((folder / "out" / "metrics.jsonl").read_text().splitlines()) == 4
    return options, folder / "out"


@pytest.mark.slow
def test_a_resumed_run_continues_as_an_unbroken_one_on_more_ranks(cut_short, tmp_path):
    def losses(launcher, out, *arguments):
        _, metrics, validation_loss = train(launcher, out, *arguments)
        assert [row["step"] for row in metrics] == [1, 2, 3, 4, 5]
        return [*(row["loss"] for row in metrics), validation_loss]

    options, out = cut_short
    wanted = losses(forked(), tmp_path / "unbroken", *options)
    # The balance loss is taken over each rank's batch, so it differs a little.
    on_two = losses(forked(2), shutil.copytree(out, tmp_path / "two"), "--resume")
    assert on_two == pytest.approx(wanted, rel=1e-3)


# Multiplies the weights by the first argument after each step.
DIVERGING = f"""
import runpy, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

sys.path.insert(0, {str(TRAIN.parent)!r})
factor = float(sys.argv.pop(1))

def spoil(optimizer, *_):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.data.mul_(factor)

register_optimizer_step_post_hook(spoil)
runpy.run_path({str(TRAIN)!r}, run_name="__main__")
"""


@pytest.mark.parametrize(
    ("factor", "steps", "message"),
    [
        ("nan", 5, "at step 4: its loss is nan"),
        ("inf", 3, "at step 3: its largest weight is"),
        ("10", 5, "at step 4: its loss rose"),
    ],
)
def test_a_diverged_run_leaves_its_last_checkpoint(cut_short, tmp_path, factor, steps, message):
    out = shutil.copytree(cut_short[1], tmp_path / "out")
    (tmp_path / "diverging.py").write_text(DIVERGING)
    arguments = factor, "--resume", "--out", out, "--steps", steps
    done = run(*forked(2), tmp_path / "diverging.py", *arguments, status=1)
    assert done.stderr.count(f"error: the run diverged {message}") == 1
    assert len(checkpoint.read_extra(out / "checkpoint")["metrics"]) == 2


def test_what_cannot_be_resumed_gets_one_line_and_loses_nothing(cut_short, tmp_path, capsys):
    out = shutil.copytree(cut_short[1], tmp_path / "out")
    (tmp_path / "other").write_text(TEXT.upper())
    metrics = (out / "metrics.jsonl").read_text()
    next(out.glob("checkpoint/*/*.distcp")).write_bytes(b"short")
    for arguments, message in [
        (["--out", tmp_path / "none"], "no finished checkpoint"),
        (["--out", out, "--data", tmp_path / "other"], "trained on another text"),
        (["--out", out, "--steps", 1], "the run is at step 2"),
        (["--out", out, "--seed", 1], "has --seed 0"),
    ]:
        words = map(str, [TRAIN, "--resume", "--dry-run", *arguments])
        with mock.patch.object(sys, "argv", list(words)), pytest.raises(SystemExit, match="1"):
            runpy.run_path(str(TRAIN), run_name="__main__")
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    (line,) = run(*forked(), TRAIN, "--resume", "--out", out, status=1).stderr.splitlines()
    assert ".distcp has 5 bytes" in line
    assert (out / "metrics.jsonl").read_text() == metrics
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"", "is empty"), (b"abc", "too short")]
)
def test_bad_data_gets_one_line(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    arguments = "--data", tmp_path / "text", "--out", tmp_path / "out"
    (line,) = run(*forked(), TRAIN, *arguments, status=1).stderr.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_full_disk_is_told_once_and_ends_all(tmp_path):
    (tmp_path / "metrics.jsonl").symlink_to("/dev/full")
    done = run(*mpiexec(2), TRAIN, "--out", tmp_path, status=1)
    assert done.stderr.count("metrics.jsonl: No space left on device") == 1
    assert "Traceback" not in done.stderr


def test_a_fault_on_one_rank_is_told_once_and_ends_all(tmp_path):
    (tmp_path / "file").touch()
    done = run(*torchrun(2), TRAIN, "--out", tmp_path / "file", status=1)
    assert done.stderr.count("error: cannot write to") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_give_the_same_bytes(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert corpus.read_text(tmp_path / "text") == TEXT.encode()


def test_a_one_byte_encoding_keeps_its_bytes(tmp_path):
    (tmp_path / "text").write_text(TEXT, "latin-1", newline="\r\n")
    assert corpus.read_text(tmp_path / "text") == TEXT.encode("latin-1")


def test_what_is_not_text_is_refused(tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-16-le")
    with pytest.raises(ValueError, match="not plain text"):
        corpus.read_text(tmp_path / "text")
    with pytest.raises(ValueError, match="Is a directory"):
        corpus.read_text(tmp_path)
