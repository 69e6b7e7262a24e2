"""PEFT's format for our adapters, and our low-rank path for PEFT's.

Nothing here imports PEFT, which takes seconds: `wrappers` is installed once the program has.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def install_with_peft() -> None:
    if sys.modules.get("peft") is None:
        sys.meta_path.insert(0, _InstallAfterImport())
    else:
        _install()


def _install() -> None:
    layers = sys.modules.get("peft.tuners.lora.layer")
    # An older PEFT keeps merging its adapters into the weights for each call, which is right too.
    if hasattr(getattr(layers, "ParamWrapper", None), "get_delta_factors"):
        from . import wrappers

        wrappers.install()


class _InstallAfterImport:
    """An import hook. It lets the other finders find PEFT, and follows its loading."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "peft":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            _install()

        loader.exec_module = execute_and_install
        return spec
