"""PaddleDetection's exports, with the `infer_cfg.yml` beside them. Its `deploy/python` shows what each key means."""

from pathlib import Path

import numpy as np
import onnx

from boxsieve.core.text_files import naming, parse_yaml, read_text
from boxsieve.detectors.graphs import NodeList
from boxsieve.detectors.pipeline import Pipeline
from boxsieve.detectors.sources import layouts, nms_cut, rows
from boxsieve.detectors.sources.head import with_opset
from boxsieve.detectors.sources.image_input import inputs_of
from boxsieve.detectors.sources.onnx_file import OnnxFile
from boxsieve.detectors.sources.source import Source
from boxsieve.detectors.sources.transforms import Recipe, Transform, expecting, fitting, numbers, source_of, truth
from boxsieve.steps.canvas import Filter
from boxsieve.steps.canvas_config import IMAGES

CONFIG = "infer_cfg.yml"
_FILTERS: dict[int, Filter] = {1: "opencv", 2: "cubic"}  # by OpenCV's numbers
_BOX_SCORE_CLASS = (2, 3, 4, 5, 1, 0)  # in its rows


def describe(path: Path, model: onnx.ModelProto) -> Source | None:
    inputs, config = {info.name for info in model.graph.input}, path.with_name(CONFIG)
    if "image" not in inputs:
        return None
    if not config.is_file():
        return Source() if "scale_factor" in inputs else None
    with naming(config):
        settings = parse_yaml(read_text(config))
        with expecting("a list under Preprocess, and any label_list and draw_threshold"):
            transforms, labels = [*settings["Preprocess"]], settings.get("label_list")
            names = labels if isinstance(labels, list) and all(isinstance(x, str) for x in labels) else None
            # An NMS node has a threshold of its own. Without one, every query is a row.
            threshold = None if nms_cut.has_nms(model.graph) else settings.get("draw_threshold")
            facts = {"class_names": names or None, "score_threshold": threshold and float(threshold)}
        source = source_of(config, Recipe(channel_order="rgb", **facts), transforms, _READERS)
    with naming(path):
        return fitting(source, config, inputs_of(model.graph).size)


def _resize(recipe: Recipe, settings: Transform) -> None:
    keeps_ratio, interpolation = truth(settings.get("keep_ratio", True)), int(settings.get("interp", 1))
    size = numbers(settings["target_size"], 2, int)
    recipe.resize("pad" if keeps_ratio else "stretch", size, _FILTERS.get(interpolation), interpolation)


def _normalize(recipe: Recipe, settings: Transform) -> None:
    pixel_range, kind = 1 if truth(settings.get("is_scale", True)) else 255, settings.get("norm_type", "mean_std")
    if kind == "mean_std":
        recipe.normalize(pixel_range, numbers(settings["mean"], 3), numbers(settings["std"], 3))
    elif kind == "none":
        recipe.normalize(pixel_range, (0, 0, 0), (1, 1, 1))
    else:
        recipe.cannot(f" with the norm_type {kind!r}")


def _pad(recipe: Recipe, settings: Transform) -> None:
    recipe.pad(numbers(settings.get("fill_value", 114), 3), size=numbers(settings["size"], 2, int))


def _pad_to_stride(recipe: Recipe, settings: Transform) -> None:
    recipe.pad((0, 0, 0), stride=max(int(settings.get("stride", 0)), 1))


def _permute(recipe: Recipe, settings: Transform) -> None:
    """It only puts the channels first, which the graph shows. Before release 2 it could also reverse them."""
    if truth(settings.get("to_bgr", False)):
        recipe.cannot(" with to_bgr")


_READERS = {
    "Resize": _resize,
    "NormalizeImage": _normalize,
    "Pad": _pad,
    "PadStride": _pad_to_stride,
    "Permute": _permute,
}


def pipeline(file: OnnxFile) -> Pipeline:
    """Without NMS, as its DETRs are, a graph gives all images' rows of class, score and box, and each one's count."""
    names = [info.name for info in file.graph.output]
    if len(names) != 2 or nms_cut.has_nms(file.graph) or file.source.is_told("layout", "head", "use_output"):
        return nms_cut.pipeline_of_any_graph(file)
    file, samples = with_opset(file, rows.OPSET).sampled([], shared=names)
    counts, table = sorted(names, key=lambda name: samples[name].ndim)
    if samples[counts].dtype.kind != "i" or samples[table].shape[1:] != (len(_BOX_SCORE_CLASS),):
        return nms_cut.pipeline_of_any_graph(file)
    if samples[counts].size != file.sample_batch or (samples[counts] * file.sample_batch != len(samples[table])).any():
        raise file.error("expected its count to be the same for every image, as without NMS: write a --head FILE.py")

    nodes = NodeList("paddle")
    shape = nodes.add("Concat", nodes.batch_size(IMAGES), nodes.integers([-1, len(_BOX_SCORE_CLASS)]), axis=0)
    by_image = nodes.add("Reshape", nodes.cast(table, np.float32), shape)
    reordered = nodes.add("Gather", by_image, nodes.integers(_BOX_SCORE_CLASS), axis=2)
    return layouts.finished_rows(rows.with_table(file, nodes, reordered), "PaddleDetection's rows")
