import pytest
import torch
from hypothesis import HealthCheck, settings

from moe_layer.kernels.backends import ISA_VARIABLE
from moe_layer.kernels.cpu.kernels import instruction_sets

pytest.register_assert_rewrite("support")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=instruction_sets())
def isa(request, monkeypatch):
    """Forces each instruction set that this CPU runs."""
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    return request.param


@pytest.fixture(params=["reference", *instruction_sets()])
def backend(request, monkeypatch):
    """The reference back end, and the native one with each instruction set."""
    if request.param == "reference":
        return "reference"
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    return "cpu"


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
