"""The end of a graph with a NonMaxSuppression node, run on made-up candidates in place of the network's.

The node only picks indices. What they become is up to the nodes after it, which every toolkit writes differently.
"""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np
import onnx

from boxsieve.detectors.graphs import attributes_of, dependents, trace_back
from boxsieve.detectors.sources.nms_nodes.node import LARGEST_FRACTION, computed_from
from boxsieve.detectors.sources.onnx_file import OnnxFile, Samples
from boxsieve.steps.canvas_config import IMAGES

_MOVES = frozenset({"Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"})
_DIGIT = 1024  # float16 holds every whole number below it


class NotUnderstoodError(Exception):
    """The text completes "it ..."."""


class Rig:
    """Its `roots` are the last tensors of the network from which both the node's inputs and the outputs follow.

    Candidates are (class, row) pairs of the first image.
    """

    def __init__(self, file: OnnxFile, node: onnx.NodeProto, outputs: Sequence[str]) -> None:
        self.file = dataclasses.replace(file, fixed_batch=file.fixed_batch or 1)
        self.boxes, self.scores, self.selected, self.outputs = *node.input[:2], node.output[0], outputs
        self.random = np.random.default_rng(0)
        graph = file.graph
        self._makers = {name: each for each in graph.node for name in each.output}
        self._variables = computed_from(graph, [IMAGES])
        own = {self.source_of(self.boxes), self.source_of(self.scores)}
        before = computed_from(graph, {IMAGES, *own}) - dependents(graph, [self.selected])
        sizes = {each.output[0] for each in graph.node if each.op_type == "Shape" and each.input[0] in before}
        read_later = trace_back(graph, outputs, {*before, *sizes, self.selected})[1] & before
        read = own.union(*map(self._parts, read_later))
        roots = self._independent(read, sizes)
        if self.source_of(self.scores) not in roots:  # they may be computed from the head whose slice the boxes are
            roots |= self._independent(read - {self.source_of(self.boxes)}, sizes)
        self.roots = sorted(roots)
        sizes &= trace_back(graph, [*outputs, self.selected], {*self.roots, *sizes})[1]

        noise = self.file.noise(file.canvas)
        self.real = self.file.run(noise, [*self.roots, *sorted(sizes), self.scores])
        self.images, self.classes, self.rows = self.real[self.scores].shape
        self._fixed = {name: self.real[name] for name in sizes} | {x: noise[x] for x in noise if x != IMAGES}
        self._score_root, self._score_places = self._trace_scores()
        self.others = [name for name in self.roots if name != self._score_root]
        per_row = [name for name in self.others if self.real[name].size == self.images * self.rows]
        self.label_root = next((x for x in per_row if self.classes == 1 and not (self.real[x] % 1).any()), None)

    def source_of(self, name: str, through: Collection[str] = _MOVES) -> str:
        """Follow a tensor back through the nodes that only rearrange values."""
        while (maker := self._makers.get(name)) and maker.op_type in through:
            if not self._variables.isdisjoint(maker.input[1:]):
                break
            name = maker.input[0]
        return name

    def label_count(self) -> int | None:
        """Return one more than the highest label, if they follow from an ArgMax alone, maybe shifted or looked up."""
        graph, labels = self.file.graph, self.label_root or ""
        choices = {each.output[0]: each for each in graph.node if each.op_type == "ArgMax"}
        needed = trace_back(graph, [labels], choices)[1]
        if IMAGES in needed or len(needed & choices.keys()) != 1:
            return None
        (name,) = needed & choices.keys()
        choice = choices[name]
        scores, real = self.file.run(self.file.noise(self.file.canvas), [choice.input[0], name]).values()
        count = scores.shape[attributes_of(choice).get("axis", 0)]
        every = np.resize(np.arange(count), (-(-count // real.size), *real.shape))
        return 1 + max(int(self.file.run({**self._fixed, name: each}, [labels])[labels].max()) for each in every)

    def feeds(self, pairs: np.ndarray, scores: np.ndarray, labels: int = 1, *, anywhere: bool = False) -> Samples:
        """Return new random boxes and labels, and these scores. All other scores are 0.

        The boxes lie well within the canvas, as corners and as centres and sizes, unless they may be `anywhere`.
        """
        feeds = dict(self._fixed)
        for name in self.roots:
            real = self.real[name]
            low, high = (-0.05, 0.4) if anywhere else (0.3, 0.4)
            values = self.random.uniform(low, high, real.shape)
            if real.shape[-1:] == (4,):
                values[..., 2:] += self.random.uniform(0.5, 0.7) if anywhere else 0.15
            else:  # any of its values may be a width
                values = np.abs(values)
            values *= (
                1 if np.abs(real).max() <= LARGEST_FRACTION else min(self.file.canvas.height, self.file.canvas.width)
            )
            feeds[name] = values.astype(real.dtype)
        if self.label_root:
            feeds[self.label_root][...] = self.random.integers(0, labels, self.real[self.label_root].shape)
        table = feeds[self._score_root].reshape(-1)
        table[self._score_places] = 0
        table[self._score_places[0, pairs[:, 0], pairs[:, 1]]] = scores
        return feeds

    def run(self, feeds: Samples, names: Sequence[str], pairs: np.ndarray | None = None) -> Samples:
        """With `pairs`, the node is taken to have picked those."""
        if pairs is not None:
            feeds = feeds | {self.selected: np.column_stack([np.zeros(len(pairs), np.int64), pairs])}
        return self.file.run(feeds, names)

    def candidates(self, count: int, classes: Sequence[int], floor: float = 0.5) -> tuple[np.ndarray, np.ndarray]:
        """Return pairs in the node's order, and their scores: distinct in float16 too, and above `floor`."""
        places = self.random.permutation(len(classes) * self.rows)[:count]
        pairs = np.column_stack([np.asarray(classes)[places // self.rows], places % self.rows])
        steps = np.unique(np.linspace(floor, max(1, 1.1 * floor), 256).astype(np.float16))[1:]
        scores = self.random.permutation(steps)[: len(pairs)].astype(np.float64)
        order = np.lexsort((-scores, pairs[: len(scores), 0]))
        return pairs[order], scores[order]

    def _parts(self, name: str) -> set[str]:
        """Return a tensor's source, or those of its columns if the node's scores were joined to others for it."""
        maker = self._makers.get(source := self.source_of(name))
        parts = set(map(self.source_of, maker.input)) if maker and maker.op_type == "Concat" else set()
        return parts & self._variables if self.source_of(self.scores) in parts else {source}

    def _independent(self, names: set[str], sizes: set[str]) -> set[str]:
        graph = self.file.graph
        for name in sorted(names):
            others = names - {name}
            needs_pixels = IMAGES in trace_back(graph, [name], others | sizes)[1] - others
            if name in computed_from(graph, others) and not needs_pixels:
                names = others
        return names

    def _trace_scores(self) -> tuple[str, np.ndarray]:
        """Return the root that holds the scores, and the place in it of each, found by sending the places through."""
        root = self.source_of(self.scores, _MOVES)
        while root not in self.roots and self._makers.get(root, onnx.NodeProto()).op_type == "Cast":
            root = self.source_of(self._makers[root].input[0])
        if root not in self.roots:
            raise NotUnderstoodError("returns other scores than those that the node compares, or computes them again")
        real, places = self.real[root], np.zeros(self.real[self.scores].shape, np.int64)
        for power in range(3):
            digits = (np.arange(real.size) // _DIGIT**power % _DIGIT).reshape(real.shape).astype(real.dtype)
            moved = self.file.run({**self._fixed, root: digits}, [self.scores])[self.scores]
            places += moved.astype(np.int64) * _DIGIT**power
        return root, places
