import sys
from multiprocessing import forkserver

import pytest
from support import nvidia


@pytest.fixture
def transformer_engine(monkeypatch):
    """The test's ranks have Transformer Engine, and `stock_spec` takes its modules."""
    start_process = nvidia.fork_server().connect_to_new_process
    monkeypatch.setattr(forkserver, "connect_to_new_process", start_process)
    monkeypatch.setattr(sys, "path", [*sys.path, str(nvidia.FOLDER)])  # which the ranks inherit


@pytest.fixture(params=["local", "transformer_engine"])
def either_modules(request):
    if request.param != "local":
        request.getfixturevalue(request.param)
