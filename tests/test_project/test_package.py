"""Importing, falling back, and `python -m moe_layer`."""

import numpy
import pytest
from support.commands import PYTHON, forked, run

import moe_layer

WITHOUT_NATIVE_CODE = """
import sys, warnings, pytest, torch
sys.modules["moe_layer.kernels.cpu._native"] = None
from moe_layer import MoEConfig, MoELayer

warnings.simplefilter("always")
for _ in range(2):
    layer = MoELayer(MoEConfig(16, 24, 4, 2))
    layer(torch.randn(8, 16)).sum().backward()
    assert layer.experts.down_proj.grad.any()
with pytest.raises(RuntimeError, match="backend='cpu' cannot run: the native CPU kernels"):
    MoELayer(MoEConfig(16, 24, 4, 2, backend="cpu"))(torch.randn(8, 16))
"""


def test_importing_loads_no_optional_package():
    code = "import sys, moe_layer; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = set(run(*PYTHON, "-c", code).stdout.split())
    assert "moe_layer" in loaded
    assert not loaded & {"megatron", "transformers", "triton", "torch_npu", "mpi4py", "apex"}


def test_a_missing_extra_is_named():
    code = """
import importlib, sys, pytest, torch, moe_layer
sys.modules.update(dict.fromkeys(["megatron", "transformers", "triton"]))
for extra in ("megatron", "transformers"):
    with pytest.raises(ImportError, match=f"moe_layer's `{extra}` extra"):
        importlib.import_module(f"moe_layer.integrations.{extra}")
with pytest.raises(RuntimeError, match="moe_layer's `triton` extra"):
    moe_layer.MoELayer(moe_layer.MoEConfig(16, 24, 4, 2, backend="triton"))(torch.randn(8, 16))
"""
    run(*PYTHON, "-c", code)


def test_without_native_code_auto_falls_back_with_one_warning():
    stderr = run(*PYTHON, "-c", WITHOUT_NATIVE_CODE).stderr
    assert stderr.count("UserWarning: moe_layer is using its slow reference back end") == 1


def test_the_command_says_what_runs_here():
    done = run(*PYTHON, "-m", "moe_layer", MOE_LAYER_CPU_ISA="portable")
    assert f"moe_layer {moe_layer.__version__}, torch " in done.stdout
    assert 'backend="auto" on cpu: cpu (portable)' in done.stdout


def plan(*arguments):
    title, _, _, *rows = run(*forked(), "-m", "moe_layer", "plan", *arguments).stdout.splitlines()
    assert title.startswith("Estimates")
    return [[float(word) for word in row.split()[:9]] for row in rows]


def test_plan_covers_8_to_256_ranks_and_follows_the_link():
    fast, slow = plan(), plan("--link-gbps", 100)
    assert [row[0] for row in fast] == [8, 16, 32, 64, 128, 256]
    for (*_, alltoall, mc2, fused, auto), slower in zip(fast, slow, strict=True):
        assert max(mc2, fused, auto) <= alltoall
        assert slower[5] == pytest.approx(4 * alltoall, rel=0.01)


def test_plan_shows_what_lending_and_two_levels_gain():
    options = "--borrow-experts", 2, "--ranks-per-node", 8, "--link-gbps", 100
    even, skewed = plan(*options), plan(*options, "--skew", 0.5, "--node-link-gbps", 3600)
    # The rows that cross nodes have a closed form under even routing.
    crossing = [n for row in even for n in row[4:6]]
    wanted = [0, 0, 3.26, 1.0, 5.45, 2.71, 6.72, 4.63, 7.40, 6.12, 7.75, 7.04]
    assert crossing == pytest.approx(wanted, abs=0.03)
    assert all(two_levels < plain for *_, plain, _, two_levels in even[1:])
    for _, busiest, after, loans, _, _, plain, lending, _ in skewed:
        assert 1 < after < busiest
        assert loans > 0
        assert lending < plain


def test_plan_reads_a_recorded_routing(tmp_path):
    ids = numpy.zeros((3, 2, 50, 1), numpy.uint8)
    ids[:, 0] = 7
    numpy.save(path := tmp_path / "ids.npy", ids)
    ((ranks, busiest, after, loans, *_),) = plan(
        "--routing", path, "--borrow-experts", 1, "--link-gbps", 1e6
    )
    assert (ranks, busiest, after, loans) == (8, 4, 1, 6)
    for bad in (ids.astype(float), ids.flatten(), ids[:0]):
        numpy.save(path, bad)
        done = run(*forked(), "-m", "moe_layer", "plan", "--routing", path, status=2)
        assert "must hold" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ranks-per-node", 3], "ranks_per_node must divide"),
        (["--routing", "missing.npy"], "missing.npy"),
        (["--ranks", 7], "divisible by the group's size, 7"),
        (["--link-gbps", 0], "--link-gbps"),
        (["--top-k", 300], "top_k"),
    ],
)
def test_plan_refuses_bad_numbers_in_one_line(arguments, message):
    (line,) = run(*forked(), "-m", "moe_layer", "plan", *arguments, status=2).stderr.splitlines()
    assert message in line
