"""A user's ONNX file as a network to attach: an image goes in, and one row of numbers comes out."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from boxsieve.detectors.graphs import NodeList, in_words
from boxsieve.detectors.options import Options
from boxsieve.detectors.pipeline import GraphStep
from boxsieve.detectors.sources.image_input import INPUT_FLAGS
from boxsieve.detectors.sources.model_file import read_model
from boxsieve.detectors.sources.network import graph_step
from boxsieve.detectors.sources.onnx_file import OnnxFile, original_name
from boxsieve.detectors.sources.overlay import overlay
from boxsieve.detectors.sources.source import Source
from boxsieve.steps.canvas_config import IMAGES
from boxsieve.steps.crops import VALUES

_ACTIVATIONS = {"logits": "Sigmoid", "softmax": "Softmax"}
_ROUNDING = 0.01  # of the largest value: more than FP16's


def read_crop_network(path: Path, options: Options, step_name: str) -> tuple[OnnxFile, GraphStep]:
    """Only flags state its pixels. A classifier's metadata describes how to cut a whole photo, and not a crop."""
    source = overlay(Source(), options)
    source.allow_only((*INPUT_FLAGS, "use_output", "score_format"), "an attached network")
    file = OnnxFile.of(path, read_model(path), source)
    if file.further_inputs:
        raise file.error(f"expected an image as its only input, got also {file.further_inputs[0]}")
    file.known_canvas()
    output = _chosen_output(file)
    file, samples = file.sampled([output])
    sample = samples[output]
    if not (isinstance(sample, np.ndarray) and sample.dtype.kind in "fiub" and sample.size):
        raise file.error(f"expected {original_name(output)!r} to be a tensor of numbers")
    if len(sample) != file.sample_batch:
        raise file.error(f"expected {original_name(output)!r} to have a row for each image, got {list(sample.shape)}")

    nodes = NodeList("row")
    rows = nodes.add("Reshape", nodes.cast(output, np.float32), nodes.integers([-1, sample[0].size]))
    nodes.add(_ACTIVATIONS.get(source.score_format or "", "Identity"), rows, output=VALUES)
    file = file.followed_by(nodes)
    if not file.fixed_batch and not _rows_are_independent(file):
        file = replace(file, fixed_batch=1)
    feeds = file.noise(file.known_canvas())
    return file, graph_step(file, step_name, {}, [feeds], [file.run(feeds, [VALUES])])


def _chosen_output(file: OnnxFile) -> str:
    outputs = {original_name(info.name): info for info in file.graph.output}
    chosen = file.source.use_output or list(outputs)
    if len(chosen) != 1 or chosen[0] not in outputs:
        listed = ", ".join(in_words(info).replace(info.name, name, 1) for name, info in outputs.items())
        raise file.error(f"choose one of its outputs with --use-output: {listed}")
    return outputs[chosen[0]].name


def _rows_are_independent(file: OnnxFile) -> bool:
    """A batch joins the crops of several requests. Dynamic quantization, for one, lets them change each other."""
    images = file.noise(file.known_canvas())[IMAGES]
    images[1] = images[1].min()
    together = file.run({IMAGES: images}, [VALUES])[VALUES]
    alone = np.concatenate([file.run({IMAGES: each[None]}, [VALUES])[VALUES] for each in images])
    tolerance = _ROUNDING * np.abs(np.nan_to_num(alone)).max()
    return alone.shape == together.shape and np.allclose(alone, together, rtol=0, atol=tolerance, equal_nan=True)
