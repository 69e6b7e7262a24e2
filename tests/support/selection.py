"""`--suite MARKER` and `--backend NAME` run part of the tests, often where extras are missing.

A file's markers are known only once it has been imported. So these runs import every file, but with
the large optional packages held back, and leave out the files that cannot do without them.
"""

import sys
from contextlib import contextmanager

import pytest

from moe_layer.kernels.backends import why_no_cpu_kernels

# Slow to import, and broken on some machines that have them. The suite of the same name gets one.
HELD_BACK = {"transformers", "peft", "megatron"}
MAY_BE_MISSING = {"matplotlib", "mpi4py", "psutil", "safetensors", "tqdm", "triton", "yaml"}
MAY_BE_MISSING |= {"moe_layer.kernels.cpu._native"} if why_no_cpu_kernels() else set()
LEFT_OUT = pytest.StashKey[list[str]]()


def suites(config):
    return set(filter(None, config.getoption("suite").split(",")))


@contextmanager
def _held_back(packages):
    absent = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def _is_for_lack_of(packages, error):
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name:
            return bool({error.name, error.name.partition(".")[0]} & packages)
        error = error.__cause__
    return False


class ModuleWithoutExtras(pytest.Module):
    """A test file that has no tests if it imports an optional package. Other errors stay errors."""

    def collect(self):
        held_back = HELD_BACK - suites(self.config)
        try:
            with _held_back(held_back):
                return super().collect()
        except self.CollectError as error:
            if not _is_for_lack_of(held_back | MAY_BE_MISSING, error):
                raise
            self.config.stash.setdefault(LEFT_OUT, []).append(self.path.name)
            return []
