"""Reading the torch-npu wheel as an archive. Installed without CANN, it would break torch."""

import hashlib
import sys
import types
import zipfile
from pathlib import Path

import torch
import yaml

FOLDER = Path(__file__).parents[3] / "build" / "wheels"
NAME = "torch_npu-2.13.0-cp311-cp311-manylinux_2_28_x86_64.whl"
SHA256 = "0deb809cf447d3fce636ccfdc9c9f874950f1fe76f18f4aaab31e2d345f7dac0"
_SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
_META = "torch_npu/op_plugin/meta/_meta_registrations.py"
_DTYPE_CODES = {
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}
_alive = []  # operators vanish with their libraries


def verified(path=FOLDER / NAME):
    """The archive, whose code we are about to run."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; `make test` downloads it")
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    if digest != SHA256:
        raise ValueError(f"{path} has sha256 {digest}, not {SHA256}")
    return zipfile.ZipFile(path)


def _module(name, **contents):
    module = sys.modules[name] = types.ModuleType(name)
    module.__dict__.update(contents)
    return module


def load(soc_version, cann_version):
    """Defines `torch.ops.npu`, and returns a `torch_npu` that has no operators yet."""
    archive, library = verified(), torch.library.Library("npu", "DEF")
    listing = yaml.load(archive.read(_SCHEMAS), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    for schema in sorted({entry["func"] for entry in listing["custom"]}):
        library.define(schema)

    package = _module("torch_npu", **_DTYPE_CODES)
    kinds = types.SimpleNamespace(PARAM="param", TYPE="type", VALUE="value", NOT_SUPPORT="support")
    _module("torch_npu.utils._error_code", ErrCode=kinds, ops_error=str)
    _module("torch_npu.npu.utils", get_cann_version=cann_version)
    _module("torch_npu.npu._backends", get_soc_version=soc_version)
    names = {}
    exec(compile(archive.read(_META), _META, "exec"), names)
    names["m_aten"]._destroy()  # its replacements for torch's own meta functions
    _alive.extend([library, names])
    return package
