"""The plugins in a real engine. Runs where TensorRT imports and there is a GPU."""

import numpy as np
import pytest

from tests.devices import gpu_device
from tests.tensorrt_plugins.cases import CASES

trt = pytest.importorskip("tensorrt")
LOGGER = trt.Logger(trt.Logger.WARNING)


def build_plan(case):
    from boxsieve.tensorrt import plugins

    builder = trt.Builder(LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    profile, inputs = builder.create_optimization_profile(), []
    dtype = trt.float16 if case.dtype is np.float16 else trt.float32
    for index, (least, most) in enumerate(zip(case.inputs(1), case.inputs(4), strict=True)):
        batched = least.shape != most.shape
        inputs.append(network.add_input(f"input_{index}", dtype, (-1 if batched else 1, *least.shape[1:])))
        if batched:
            profile.set_shape(f"input_{index}", least.shape, most.shape, most.shape)
    outputs = getattr(plugins, f"add_{case.operator}")(network, *inputs, **case.parameters)
    for name, tensor in outputs._asdict().items():
        tensor.name = name
        network.mark_output(tensor)
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    return builder.build_serialized_network(network, config), outputs._fields


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_a_deserialised_engine_gives_the_operators_results(case):
    gpu = gpu_device()
    import cupy

    plan, output_names = build_plan(case)
    runtime = trt.Runtime(LOGGER)
    engine = runtime.deserialize_cuda_engine(plan)
    context, stream = engine.create_execution_context(), cupy.cuda.Stream(non_blocking=True)

    for images in (1, 4):
        arrays = {f"input_{index}": gpu.upload(array) for index, array in enumerate(case.inputs(images))}
        for name, array in arrays.items():
            context.set_input_shape(name, array.shape)
        for name in output_names:
            arrays[name] = cupy.full(
                tuple(context.get_tensor_shape(name)), 77, trt.nptype(engine.get_tensor_dtype(name))
            )
        for name, array in arrays.items():
            context.set_tensor_address(name, array.data.ptr)
        cupy.cuda.get_current_stream().synchronize()
        assert context.execute_async_v3(stream.ptr)
        stream.synchronize()

        case.assert_right([gpu.download(arrays[name]) for name in output_names], images)
