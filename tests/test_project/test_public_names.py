"""The public names and signatures, which later releases must keep.

`public_names.txt` may gain lines, and a line may gain parameters that have defaults and come last
or are keywords. Any other change breaks someone's program. This file, run as one, prints it.
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from typing import get_args
from unittest import mock

from support.commands import ROOT

from moe_layer import MoEConfig, MoELayer, __main__
from moe_layer.engine.options import Options
from moe_layer.functional import moe
from moe_layer.functional.dispatch import Wire

MODULES = (
    *("", ".functional", ".training", ".checkpoint", ".comm", ".testing"),
    *(".integrations.megatron", ".integrations.transformers"),
)


def signature(function):
    whole = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name[0] != "_"]
    return str(inspect.Signature(bare))


def describe_class(name, cls):
    yield name + ("" if issubclass(cls, Exception) else signature(cls))
    for member, value in vars(cls).items():
        if member[0] != "_" and inspect.isfunction(value):
            yield f"{name}.{member}{signature(value)}"
        elif member[0] != "_" and isinstance(value, property):
            yield f"{name}.{member}"


def public_values():
    for suffix in MODULES:
        module = importlib.import_module(f"moe_layer{suffix}")
        yield from ((f"{module.__name__}.{n}", getattr(module, n)) for n in module.__all__)


def command_line_flags():
    with (
        mock.patch("argparse._ActionsContainer.add_argument") as add,
        mock.patch("argparse.ArgumentParser.parse_args"),
        mock.patch.object(__main__, "describe"),
    ):
        __main__.main()
    return [call.args[0] for call in add.call_args_list if call.args[0].startswith("--")]


def describe():
    for name, value in public_values():
        if inspect.isclass(value):
            yield from describe_class(name, value)
        else:
            yield name + (signature(value) if inspect.isroutine(value) else "")
    choices = {field.name: field.type for field in dataclasses.fields(MoEConfig)} | {"wire": Wire}
    for option in (
        "activation",
        "score",
        "precision",
        "strategy",
        "backend",
        "wire",
        "balance_scope",
    ):
        yield from (f"{option}={choice!r}" for choice in get_args(choices[option]))
    everything = {"shared_expert_size": 8, "shared_expert_gate": True, "constant_experts": 1}
    layer = MoELayer(MoEConfig(8, 8, 2, 2, bias=True, bias_update_rate=0.1, **everything))
    yield from (f"layer.{key}" for key in layer.state_dict())
    yield from (f"python -m moe_layer plan {flag}" for flag in command_line_flags())


def test_names_and_signatures_are_the_pinned_ones():
    pinned = Path(__file__).parents[1] / "public_names.txt"
    assert list(describe()) == pinned.read_text().splitlines()


def test_every_entry_point_takes_every_option_with_the_same_default():
    from moe_layer.integrations.megatron import use_moe_layer
    from moe_layer.integrations.transformers import register_experts

    defaults = [
        {name: inspect.signature(entry).parameters[name].default for name in Options._fields}
        for entry in (moe, MoEConfig, use_moe_layer, register_experts)
    ]
    assert all(each == defaults[0] for each in defaults)


def test_the_manual_gives_every_public_name_and_every_setting():
    words = set(re.findall(r"\w+", " ".join(p.read_text() for p in (ROOT / "docs").glob("*.md"))))
    names = {name.rpartition(".")[2] for name, _ in public_values()}
    assert not (names | {field.name for field in dataclasses.fields(MoEConfig)}) - words


if __name__ == "__main__":
    print(*describe(), sep="\n")
