"""A pipeline as the plain data of a manifest, and back. Its graphs are the files of the revision's models.

Each record is stored under its type's name, field by field. So these names are part of the format, and a new field
needs a default.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.pipeline import (
    Attachment,
    Claims,
    FinishStep,
    GraphStep,
    Kind,
    ModelOutput,
    OperatorStep,
    Pipeline,
)
from boxsieve.repository.revisions import Revision
from boxsieve.steps.canvas import Canvas
from boxsieve.steps.model_config import TensorConfig

_TYPE = "$type"
_RECORDS = {
    each.__name__: each
    for each in (Pipeline, Canvas, GraphStep, OperatorStep, FinishStep, ModelOutput, TensorConfig, Claims, Attachment)
}


def pipeline_as_data(pipeline: Pipeline, graph_files: Mapping[str, str]) -> Any:
    """`pipeline` is as its runtime edited it, and `graph_files` has each graph step's file."""

    def plain(value: Any) -> Any:
        if isinstance(value, Kind):
            return {_TYPE: "Kind", "name": value.name}
        if type(value) in _RECORDS.values():
            names = getattr(value, "_fields", None) or [each.name for each in dataclasses.fields(value)]
            fields = {name: getattr(value, name) for name in names}
            if isinstance(value, GraphStep):
                fields["graph"] = graph_files[value.name]
            return {_TYPE: type(value).__name__, **plain(fields)}
        if isinstance(value, Mapping):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if not isinstance(value, str | int | float | None):
            raise TypeError(f"a manifest cannot hold a {type(value).__name__}: add it to _RECORDS")
        return value

    return plain(pipeline)


def has_attached(revision: Revision) -> bool:
    """It reads no graph, so that export can replace a revision whose files are damaged."""
    return any(step.get("attachment") for step in (revision.manifest.pipeline or {}).get("steps", ()))


def read_pipeline(revision: Revision) -> Pipeline:
    """Its graphs already have the runtime's edits."""
    if revision.manifest.pipeline is None:
        raise BoxsieveError(
            f"{revision.name} was exported by an earlier boxsieve, which stored no description of it: export it again"
        )

    def typed(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(typed, value))
        if not isinstance(value, dict):
            return value
        fields: dict[str, Any] = {key: typed(each) for key, each in value.items()}
        kind = fields.pop(_TYPE, None)
        if kind == "Kind":
            return Kind[fields["name"]]
        if kind == "GraphStep":
            fields["graph"] = onnx.load(revision.folder / fields["graph"])
        return _RECORDS[kind](**fields) if kind else fields

    try:
        pipeline: Pipeline = typed(revision.manifest.pipeline)
    except (OSError, DecodeError) as error:
        raise BoxsieveError(
            f"a graph of {revision.name} is missing or damaged ({type(error).__name__}): "
            "roll back, or export it to another folder"
        ) from error
    except (KeyError, TypeError) as error:
        raise BoxsieveError(f"the manifest of {revision.name} is from a later boxsieve, or edited: {error}") from error
    return pipeline
