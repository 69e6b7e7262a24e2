"""Imports point one way, and each part keeps to its job."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest
from support.commands import PYTHON, ROOT, run

PACKAGE = ROOT / "moe_layer"
# A part may import from its own level and from those below it.
LEVELS = [
    "__main__",
    "__init__",
    "integrations",
    "training checkpoint testing",
    "layer router experts config replay",
    "functional transforms",
    "autograd sharding",
    "engine",
    "comm",
    "checks",
    "kernels",
    "torch_support",
]
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts.split()}
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}


def part_of(path):
    return path.parts[0].removesuffix(".py")


def imported_names(path):
    """In full, including those that a function imports when it runs."""
    package = ".".join(("moe_layer", *path.parent.parts))
    for node in ast.walk(ast.parse(SOURCES[path])):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_every_part_has_a_level_and_is_in_the_manual():
    assert set(map(part_of, SOURCES)) == LEVEL_OF.keys()
    named = set(re.findall(r"`(\w+)/?`", (ROOT / "docs" / "internals.md").read_text()))
    assert LEVEL_OF.keys() - named == {"__init__", "__main__"}


def test_no_import_points_upwards():
    upwards = []
    for path in SOURCES:
        for name in imported_names(path):
            top, part, *_ = *name.split("."), ""
            # Any other name is one that `__init__` offers.
            level = LEVEL_OF.get(part, LEVEL_OF["__init__"])
            if top == "moe_layer" and level < LEVEL_OF[part_of(path)]:
                upwards.append(f"{path} imports {name}")
    assert not upwards


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r"megatron\b", "integrations/megatron"),
        (r"transformers\b", "integrations/transformers"),
        (r"triton\b", "kernels/triton"),
        (r"mpi4py\b", "comm/launch.py"),
    ],
)
def test_an_optional_package_is_imported_in_one_place(pattern, allowed):
    users = [p for p in SOURCES if any(re.match(pattern, name) for name in imported_names(p))]
    assert users
    assert all(path.is_relative_to(allowed) for path in users), users


@pytest.mark.parametrize(
    ("part", "foreign"),
    [("kernels", r"torch\.(distributed|autograd)"), ("comm", r".*\.[aA]ctivation")],
)
def test_kernels_know_no_ranks_and_comm_knows_no_activation(part, foreign):
    names = {name for path in SOURCES if part_of(path) == part for name in imported_names(path)}
    assert not [name for name in names if re.match(foreign, name)]


def test_no_modules_import_each_other_in_a_cycle():
    modules = {".".join(("moe_layer", *p.with_suffix("").parts)): p for p in SOURCES}

    def imported_modules(path):
        names = set(imported_names(path))
        return (names | {name.rpartition(".")[0] for name in names}) & modules.keys()

    TopologicalSorter({name: imported_modules(path) for name, path in modules.items()}).prepare()


def test_the_top_has_few_modules_and_no_file_hides_behind_an_underscore():
    named = [path for path in SOURCES if not path.name.startswith("__")]
    assert len([path for path in named if len(path.parts) == 1]) <= 7
    assert not [path for path in named if path.name.startswith("_")]


def test_the_engine_names_no_vendor_and_loads_none():
    assert not [
        path
        for path, text in SOURCES.items()
        if part_of(path) in ("engine", "autograd") and re.search("ascend|npu\\b", text, re.I)
    ]
    code = (
        "import sys, torch, moe_layer as m; m.MoELayer(m.MoEConfig(8, 8, 2, 2))(torch.ones(1, 8));"
        "print([name for name in sys.modules if name.startswith('moe_layer') and 'ascend' in name])"
    )
    assert run(*PYTHON, "-c", code).stdout.strip() == "[]"


def test_every_autograd_function_is_written_in_one_part():
    defining = r"class \w+\((torch\.)?(autograd\.)?Function\)"
    assert {part_of(p) for p, text in SOURCES.items() if re.search(defining, text)} == {"autograd"}
