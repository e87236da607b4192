"""A pipeline as a fused model in this process, which also shows what its last operator was given."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from boxsieve.client.detections import Detection
from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.graphs import Tensor
from boxsieve.detectors.pipeline import PREPROCESS, GraphStep, Kind, ModelOutput, OperatorStep, Pipeline, tensors_of
from boxsieve.detectors.runtimes.onnx_runtime import RUNTIME
from boxsieve.detectors.trial.candidates import RAW_SCORES, Candidates, read_candidates
from boxsieve.detectors.writers import fused
from boxsieve.detectors.writers.files import write_models
from boxsieve.repository.manifest import Manifest
from boxsieve.steps import preprocess
from boxsieve.steps.canvas import Canvas
from boxsieve.steps.model import Model
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.step import Request
from boxsieve.steps.totals import Totals

_FIELDS = {
    Kind.CLASSES: "class_id",
    Kind.SCORES: "score",
    Kind.BOXES: "box",
    Kind.KEYPOINTS: "keypoints",
    Kind.CORNERS: "corners",
    Kind.MASKS: "mask",
}
_SHOWN = 10
_SHARE_OF_BEST_SCORE = 1 / 3  # a threshold that is meant for measuring AP lets much noise through


class LocalModel:
    """`edit` gives a graph the form in which it is tried."""

    def __init__(self, pipeline: Pipeline, name: str, folder: Path, edit: Callable[[GraphStep], GraphStep]) -> None:
        self._labels = dict(enumerate(pipeline.class_names or ()))
        self._fields = {_FIELDS[each.kind]: key for key, each in pipeline.outputs.items() if each.kind in _FIELDS}
        (self._operator,) = (
            x for x in pipeline.steps if isinstance(x, OperatorStep) and x.name == pipeline.detection_step
        )
        self._watched = {**self._operator.sources, **tensors_of(PREPROCESS, "output_transform", "output_size")}
        if pipeline.claims is not None and pipeline.claims.raw_scores is not None:
            network, *later = pipeline.steps
            assert isinstance(network, GraphStep)
            self._watched[RAW_SCORES] = f"{network.name}.{pipeline.claims.raw_scores}"
            pipeline = pipeline._replace(steps=[_with_scores_output(network, pipeline.claims.raw_scores), *later])
        graphs = [step for step in pipeline.steps if isinstance(step, GraphStep)]
        sources = [*self._watched.values(), *(source for step in graphs for source in step.sources.values())]
        self._names = {source: source for source in sources}
        self._names |= {output.source: name for name, output in pipeline.outputs.items()}
        outputs = {name: pipeline.outputs.get(name, ModelOutput(source)) for source, name in self._names.items()}
        steps = [edit(step) if isinstance(step, GraphStep) else step for step in pipeline.steps]
        self._pipeline, self._folder = pipeline._replace(steps=steps, outputs=outputs), folder / name
        write_models(folder, self._pipeline, Manifest(name, 1, RUNTIME.target, fused=True))
        self._model = self._load(self._pipeline)

    def on_canvas(self, canvas: Canvas) -> "LocalModel":
        other = copy.copy(self)
        other._model = self._load(self._pipeline._replace(canvas=canvas))
        return other

    def tensors(self, photo: bytes, name: str) -> dict[str, np.ndarray]:
        """Return what the networks and the last operator were given, by its source."""
        answer = self._ask(photo, name)
        return {source: answer[output] for source, output in self._names.items()}

    def detect(self, photo: bytes, name: str) -> tuple[list[Detection], Candidates | None]:
        answer = self._ask(photo, name)
        count = answer["num_detections"][0, 0]
        columns = {key: answer[x][0, :count].tolist() for key, x in self._fields.items()}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        detections = [Detection(str(self._labels.get(row["class_id"], row["class_id"])), **row) for row in rows]
        watched = {key: answer[self._names[source]][0] for key, source in self._watched.items()}
        return detections, read_candidates(self._operator, watched)

    def _load(self, pipeline: Pipeline) -> Model:
        config = ModelConfig.from_fields(fused.configs(pipeline, self._folder.name, RUNTIME, 1)[0])
        try:
            return Model(replace(config, folder=self._folder), Totals(), print)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise BoxsieveError(f"{self._folder.name} would not load: {error}") from error

    def _ask(self, photo: bytes, name: str) -> Mapping[str, np.ndarray]:
        (answer,) = self._model.execute([Request({preprocess.INPUT: np.array([[photo]], object)}, {})])
        if isinstance(answer, Exception):
            raise BoxsieveError(f"the detector fails on {name}: {answer}") from answer
        return answer


def best_of(detections: Sequence[Detection]) -> list[Detection]:
    return [x for x in detections[:_SHOWN] if x.score >= _SHARE_OF_BEST_SCORE * detections[0].score]


def _with_scores_output(step: GraphStep, name: str) -> GraphStep:
    def with_output(graph: onnx.ModelProto) -> onnx.ModelProto:
        graph = copy.deepcopy(graph)
        graph.graph.output.append(Tensor(name, np.dtype(np.float32), (-1, -1)).declaration(step.fixed_batch))
        return graph

    return step._replace(graph=with_output(step.graph), plan_graph=step.plan_graph and with_output(step.plan_graph))
