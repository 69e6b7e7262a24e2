"""Runs pytest on the native module that lies under a given folder, instead of the installed one."""

import importlib.util
import sys
from pathlib import Path

import pytest

folder, *arguments = sys.argv[1:]
(library,) = Path(folder).rglob("_native*.so")
assert b"__asan_init" in library.read_bytes(), f"{library} was built without the sanitizers"
spec = importlib.util.spec_from_file_location("moe_layer.kernels.cpu._native", library)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])

if __name__ == "__main__":  # a test's ranks import this file too
    # A sanitizer's report ends the process, so it must not be captured.
    sys.exit(pytest.main(["--capture=sys", *arguments]))
