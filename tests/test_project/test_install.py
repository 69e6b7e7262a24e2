"""The wheel and the source archive, installed where there is torch and no compiler."""

import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from support.commands import PYTHON, ROOT, run

pytestmark = pytest.mark.slow
NO_COMPILER = {"CC": "false", "CXX": "false"}
A_STEP = """
import torch, moe_layer
layer = moe_layer.MoELayer(moe_layer.MoEConfig(16, 24, 4, 2))
layer(torch.randn(8, 16)).sum().backward()
assert layer.experts.down_proj.grad.any()
print(moe_layer.__file__, torch.__version__, moe_layer.describe_backend(), sep="\\n")
"""


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    """The wheel is built from the source archive, in an environment without torch."""
    folder = tmp_path_factory.mktemp("dist")
    run(*PYTHON, "-m", "build", "--outdir", folder, ROOT)
    return {kind: next(folder.glob(f"*.{kind}")) for kind in ("whl", "tar.gz")}


def link_with_requirements(name, packages):
    """Stands in for an installation of torch, which would take minutes."""
    distribution = metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (packages / top).exists():
            (packages / top).symlink_to(distribution.locate_file(top))
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            link_with_requirements(requirement.name, packages)


@pytest.mark.parametrize(("kind", "back_end"), [("whl", "cpu ("), ("tar.gz", "reference")])
def test_an_install_needs_no_compiler_and_keeps_the_users_torch(archives, tmp_path, kind, back_end):
    run(*PYTHON, "-m", "venv", "--without-pip", tmp_path)
    python = tmp_path / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path}))
    link_with_requirements("torch", packages)
    before = set(packages.iterdir())

    run(*PYTHON, "-m", "pip", "--python", python, "install", archives[kind], **NO_COMPILER)
    assert all(path.name.startswith("moe_layer") for path in set(packages.iterdir()) ^ before)
    location, version, description = run(python, "-c", A_STEP, cwd=tmp_path).stdout.splitlines()
    assert Path(location).is_relative_to(packages)
    assert version == torch.__version__
    assert description.startswith(back_end)


def test_the_wheel_is_tied_to_no_build_of_torch(archives, tmp_path):
    with zipfile.ZipFile(archives["whl"]) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith(".so"))
        library = Path(wheel.extract(name, tmp_path))
    assert b"libtorch" not in library.read_bytes()
    assert b"libc10" not in library.read_bytes()
    # It even loads where there is no torch at all.
    code = "import _native; print(_native.instruction_sets()[-1].name)"
    assert run(sys.executable, "-S", "-c", code, cwd=library.parent).stdout == "portable\n"
