"""NVIDIA's own `tensorrt.plugin` source, on a stand-in for the native library that it wraps.

That source checks signatures, and creates, serialises and calls plugins, all in Python. The stand-in is only
the plain types beneath it, so it shows nothing of what the builder does.
"""

import enum
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np

DataType = enum.Enum("DataType", "FLOAT HALF BF16 INT32 INT64")
TYPES = {"float32": DataType.FLOAT, "float16": DataType.HALF, "int32": DataType.INT32}
_EMPTY_CLASSES = """DimensionOperation DynamicPluginTensorDesc INetworkDefinition IPluginCreatorV3Quick IPluginV3
    IPluginV3QuickAOTBuild IPluginV3QuickBuild IPluginV3QuickCore IPluginV3QuickRuntime ISymExpr ITensor"""


class Dimension(NamedTuple):
    value: object


class Field(NamedTuple):
    name: str
    data: np.ndarray
    type: object


class TensorDesc(NamedTuple):
    dims: tuple
    type: DataType
    format: str = "linear"
    scale: float = 1.0


class Registry(dict):
    def register_creator(self, creator, namespace):
        self[creator.name, creator.plugin_version, namespace] = creator

    def get_creator(self, *key):
        return self[key]


def install(monkeypatch):
    """Make `tensorrt` and `tensorrt.plugin` importable until the patch is undone, and return the former."""
    trt, registry = ModuleType("tensorrt"), Registry()
    vars(trt).update({name: type(name, (), {}) for name in _EMPTY_CLASSES.split()})
    vars(trt).update(
        DataType=DataType,
        Dims=type("Dims", (tuple,), {"MAX_DIMS": 8}),
        DimsExprs=lambda length: [None] * length,
        IDimensionExpr=Dimension,
        Logger=mock.Mock(),
        PluginField=Field,
        PluginFieldCollection=list,
        PluginFieldType=enum.Enum("FieldType", "CHAR FLOAT16 FLOAT32 FLOAT64 INT8 INT16 INT32 INT64 UNKNOWN"),
        PluginTensorDesc=TensorDesc,
        TensorFormat=enum.Enum("TensorFormat", "LINEAR"),
        TensorRTPhase=SimpleNamespace(BUILD="build", RUNTIME="runtime"),
        get_plugin_registry=lambda: registry,
    )
    source = Path(importlib.util.find_spec("tensorrt_bindings").origin).parent / "plugin" / "__init__.py"
    spec = importlib.util.spec_from_file_location("tensorrt.plugin", source)
    trt.plugin = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setitem(sys.modules, "tensorrt.plugin", trt.plugin)
    spec.loader.exec_module(trt.plugin)
    return trt
