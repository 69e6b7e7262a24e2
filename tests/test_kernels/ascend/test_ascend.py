"""The Ascend back end from outside its emulation, which runs in a process of its own."""

import re

import pytest
import torch
from support.commands import PYTHON, ROOT, run
from support.npu import wheel
from support.oracle import Problem

from moe_layer.comm.ascend import limits
from moe_layer.comm.exchange import Shape

LARGE = Shape(16, 16, 8, 7168, 4096, torch.bfloat16, int8=False)


@pytest.mark.parametrize(
    ("suite", "marks", "at_least"),
    [
        pytest.param("npu,emulated_npu,emulated_npu_ranks", "", 150, marks=pytest.mark.slow),
        pytest.param("ascend", "slow", 2, marks=pytest.mark.slow),
        ("ascend", "not slow", 30),
    ],
)
def test_on_the_emulation(suite, marks, at_least):
    options = "-q", "-p", "support.npu.plugin", "-p", "no:cacheprovider", "--suite", suite
    options += "-m", marks
    summary = run(*PYTHON, "-m", "pytest", *options, PYTHONPATH=str(ROOT / "tests")).stdout
    assert int(re.search(r"(\d+) passed", summary)[1]) >= at_least
    assert "skipped" not in summary


def test_a_missing_or_altered_wheel_is_an_error(tmp_path):
    path = tmp_path / wheel.NAME
    with pytest.raises(FileNotFoundError, match="is missing"):
        wheel.verified(path)
    path.write_bytes(b"something else")
    with pytest.raises(ValueError, match="has sha256"):
        wheel.verified(path)


def test_the_back_end_refuses_tensors_on_the_cpu():
    with pytest.raises(RuntimeError, match="backend='ascend' cannot run: the tensors are on cpu"):
        Problem.make().run(backend="ascend")


@pytest.mark.parametrize(
    ("chip", "change", "limit"),
    [
        ("A2", {"dtype": torch.float32}, "dtype"),
        ("A2", {"ranks": 12}, "group size"),
        ("A2", {"hidden_size": 7200}, "hidden_size of 32 to 7168 in steps of 32, got 7200"),
        ("A2", {"hidden_size": 1040}, "hidden_size"),
        ("A3", {"hidden_size": 992}, "hidden_size of 1024 to 8192, got 992"),
        ("A3", {"ranks": 769, "local_experts": 1}, "group size of 2 to 768"),
        ("950", {"local_experts": 65}, "num_experts of 1 to 1024, got 1040"),
        ("950", {"top_k": 17}, "top_k of 1 to 16"),
    ],
)
def test_limits_of_dispatch_are_named(chip, change, limit):
    assert limits.why_no_distribute(chip, LARGE) is None
    assert limit in limits.why_no_distribute(chip, LARGE._replace(**change))


@pytest.mark.parametrize(
    ("chip", "change", "limit"),
    [
        ("A2", {}, "chip"),
        ("A3", {"int8": True}, "precision"),
        ("A3", {"dtype": torch.float32}, "dtype"),
        ("A3", {"ranks": 4}, "group size"),
        ("A3", {"ranks": 8, "local_experts": 33}, "local experts of 1 to 32"),
        ("A3", {"ranks": 32}, "num_experts of 1 to 256"),
        ("A3", {"top_k": 1}, "top_k of 2 to 8"),
        ("A3", {"z_size": 65536}, "gate_up width"),
    ],
)
def test_limits_of_the_fused_pair_are_named(chip, change, limit):
    assert limits.why_no_fused("A3", LARGE) is None
    assert limit in limits.why_no_fused(chip, LARGE._replace(**change))


def test_chunks_shrink_to_the_window():
    assert limits.window_bytes("A3", LARGE, 512) == 3838 * limits.MB
    chunks = [limits.largest_chunk("A3", LARGE, mb * limits.MB) for mb in (3838, 3837, 200, 1)]
    assert chunks == [512, 256, 16, 16]
