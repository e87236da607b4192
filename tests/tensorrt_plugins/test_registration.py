"""The TensorRT-facing layer through a plugin's life, driven by NVIDIA's Python source and run on the emulator."""

import contextlib
import importlib.util
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests import emulator
from tests.tensorrt_plugins import native_stand_in
from tests.tensorrt_plugins.cases import CASES
from tests.tensorrt_plugins.native_stand_in import TYPES, Dimension, TensorDesc

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("tensorrt") is not None, reason="TensorRT itself is here: test_engine.py uses it"
)
STREAM, GPU = 0x5EED, 1


class Network:
    def add_plugin(self, create):
        self.inputs, _, self.plugin = create()
        return SimpleNamespace(num_outputs=self.plugin.get_num_outputs(), get_output=lambda index: index)


@pytest.fixture
def loaded(monkeypatch):
    """The stand-in, the plugins registered in it, and the launches that each stream got."""
    trt, launches = native_stand_in.install(monkeypatch), {}
    spec = importlib.util.find_spec("boxsieve.tensorrt.plugins")
    plugins = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(plugins)

    @contextlib.contextmanager
    def on_stream(stream):
        emulator.device(GPU).reset_counts()
        yield
        launches[stream] = len(emulator.device(GPU).launches)

    plugins.cupy = SimpleNamespace(
        cuda=SimpleNamespace(ExternalStream=on_stream, runtime=SimpleNamespace(getDevice=lambda: GPU))
    )
    plugins.cupy_space = emulator.space
    yield trt, plugins, launches
    for name in [name for name in sys.modules if name.startswith("tensorrt.plugin.")]:
        del sys.modules[name]


def enqueue(plugin, inputs, outputs):
    """Host arrays serve as device buffers, since the emulator's addresses are the host's."""
    descriptions = [[TensorDesc(each.shape, TYPES[each.dtype.name]) for each in side] for side in (inputs, outputs)]
    addresses = [[each.ctypes.data for each in side] for side in (inputs, outputs)]
    strides = [[np.array(each.strides) // each.itemsize for each in side] for side in (inputs, outputs)]
    plugin.enqueue(*descriptions, *addresses, *strides, STREAM)


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_is_built_serialised_and_run_at_any_batch_size(loaded, case):
    trt, plugins, launches = loaded
    network, example = Network(), case.inputs(1)
    tensors = [trt.ITensor() for _ in example]

    result = getattr(plugins, f"add_{case.operator}")(network, *tensors, **case.parameters)
    built = network.plugin
    types = built.get_output_data_types([TYPES[each.dtype.name] for each in example], [each.ndim for each in example])
    dimensions = [[Dimension("batch"), *map(Dimension, each.shape[1:])] for each in example]
    shapes = built.get_output_shapes(dimensions, [], SimpleNamespace(constant=Dimension))
    creator = trt.get_plugin_registry().get_creator(case.plugin, "1", "boxsieve")
    restored = creator.create_plugin(
        case.plugin, "boxsieve", built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME
    )

    assert (network.inputs, list(result)) == (tensors, list(range(len(shapes))))
    assert {shape[0].value for shape in shapes} == {"batch"}
    names = {dtype: name for name, dtype in TYPES.items()}
    for images in (1, 4):
        outputs = [
            np.full([images] + [axis.value for axis in shape[1:]], 77, names[dtype])
            for shape, dtype in zip(shapes, types, strict=True)
        ]
        enqueue(restored.clone(), case.inputs(images), outputs)
        case.assert_right(outputs, images)
    assert list(launches) == [STREAM]
    assert launches[STREAM] > 0
