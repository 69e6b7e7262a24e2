"""Runs one of Megatron-LM's training scripts, unchanged, with moe_layer in every MoE position."""

import argparse
import runpy
import sys
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from ..config import MoEConfig
from ..engine.options import Options


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "torchrun ... -m moe_layer.integrations.megatron_lm",
        description=f"{__doc__} The options are those of moe_layer.moe.",
        allow_abbrev=False,
    )
    for name, kind in get_type_hints(Options).items():
        flag, default = f"--{name.replace('_', '-')}", getattr(MoEConfig, name)
        parser.add_argument(flag, default=default, help="default: %(default)s", **_form_of(kind))
    parser.add_argument("script", type=Path, help="such as pretrain_gpt.py")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    return parser


def _form_of(kind: Any) -> dict[str, Any]:
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    return {"type": (get_args(kind) or (kind,))[0]}  # of `int`, or of `int | None`


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    if not args.script.is_file():
        parser.error(f"there is no file {args.script}")
    try:
        options = Options(*(getattr(args, name) for name in Options._fields)).checked()
    except ValueError as error:
        parser.error(str(error))
    # As Python does for a script. Only then is `megatron` the one of the script's checkout, which
    # is why this module lies outside the package that imports it.
    sys.path.insert(0, str(args.script.resolve().parent))
    from .megatron.scripts import take_over_process

    take_over_process(options)
    sys.argv = [str(args.script), *args.arguments]
    runpy.run_path(str(args.script), run_name="__main__")


if __name__ == "__main__":
    main()
