"""The layer beneath TensorRT: attributes, output shapes, and the CUDA kernels on raw addresses."""

import numpy as np
import pytest

from boxsieve.ops.spaces import space_of
from boxsieve.tensorrt.plugins_core import PLUGINS, Buffer
from tests import emulator
from tests.devices import emulated_device, gpu_device
from tests.tensorrt_plugins.cases import CASES


@pytest.fixture(params=[emulated_device, gpu_device], ids=["emulated", "gpu"])
def cuda(request):
    return request.param()


def run(cuda, case, inputs, change_outputs=list):
    """Play the engine: own every buffer, and hand over only addresses. Outputs start dirty."""
    plugin = PLUGINS[case.plugin]
    attributes = plugin.attributes(case.parameters)
    specs = plugin.output_specs(attributes)
    outputs = [cuda.upload(np.full((len(inputs[0]), *each.tail), 77, each.dtype)) for each in specs]
    inputs = [cuda.upload(array) for array in inputs]
    space = space_of(inputs[0])

    def buffers(arrays):
        return [Buffer(space.inspect(array)[1], array.shape, array.dtype.name) for array in arrays]

    plugin.run(space, buffers(inputs), attributes, change_outputs(buffers(outputs)))
    return [cuda.download(array) for array in outputs]


@pytest.mark.parametrize("images", [1, 3])
@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_fills_the_engines_buffers_with_the_operators_results(cuda, case, images):
    case.assert_right(run(cuda, case, case.inputs(images)), images)


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_never_waits_for_the_device(case):
    emulator.device().reset_counts()
    run(emulated_device(), case, case.inputs(2))

    assert emulator.device().launches
    assert emulator.device().waits == 0


@pytest.mark.parametrize("plugin", PLUGINS.values(), ids=list(PLUGINS))
def test_every_keyword_of_the_operator_is_an_attribute(plugin):
    keywords = [name for name in plugin.operator.signature.parameters if name not in plugin.operator.tensors]

    assert list(plugin.attribute_types) == keywords


@pytest.mark.parametrize(
    ("plugin", "parameters", "message"),
    [
        ("efficient_nms", {"max_output_boxes": 0}, "max_output_boxes: expected an integer of at least 1"),
        ("efficient_nms", {"max_output_boxes": 2.5}, "max_output_boxes: expected an integer"),
        ("efficient_nms", {"score_threshold": [0.1, 0.2]}, "score_threshold: expected one number"),
        ("efficient_nms", {"top_k": 5}, "unexpected keyword argument 'top_k'"),
        ("retinanet_nms", {"nms_thresh": 0.5}, "missing .* 'detections_per_im'"),
    ],
)
def test_a_bad_attribute_is_named_before_the_build(plugin, parameters, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PLUGINS[plugin].attributes(parameters)


def test_bad_inputs_are_named(cuda):
    case = CASES["efficient_nms, defaults"]
    boxes, scores = case.inputs(2)

    with pytest.raises(ValueError, match="boxes: expected shape"):
        run(cuda, case, [boxes[:1], scores])
    with pytest.raises(TypeError, match=r"scores: expected a tensor of .* got int8"):
        run(cuda, case, [boxes, scores.astype(np.int8)])


@pytest.mark.parametrize("change", [{"dtype": "float16"}, {"shape": (2, 49)}])
def test_refuses_a_buffer_that_it_would_overrun(cuda, change):
    case = CASES["retinanet_nms"]

    with pytest.raises(ValueError, match="outputs: expected"):
        run(cuda, case, case.inputs(2), lambda buffers: [buffers[0]._replace(**change), *buffers[1:]])
