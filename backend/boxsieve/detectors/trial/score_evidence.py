"""What a head's scores say against the way it was described. Most boxes hold no object, in any photo."""

import numpy as np

from boxsieve.detectors.pipeline import Claims
from boxsieve.detectors.sources.head import SCORE_TOLERANCE
from boxsieve.detectors.trial.candidates import Candidates

_MANY_BOXES = 16
# A trained background's median probability is above these, and an untrained class's below.
_DOMINANT_AMONG_FEW, _DOMINANT_AMONG_MANY, _MANY_CLASSES = 0.9, 0.5, 20
_SURE = 2.2  # the logit of 0.9
_UNLIKELY = -1.5  # a logit: heads with a sigmoid start at -4.6, and stay low where they see nothing


def about_scores(candidates: Candidates, claims: Claims | None) -> str | None:
    """Return a contradiction, with its likely cause."""
    if claims is None or not candidates.scores.size:
        return None
    scores = candidates.scores[np.isfinite(candidates.scores).all(1)]
    if not np.isfinite(candidates.scores).any():
        return "none of its scores is finite: check --pixel-range, --mean and --std"
    if not len(scores):
        return None
    if claims.score_format == "probabilities":
        return _no_probabilities(scores, claims) or _unnamed_background(scores[:, candidates.first_class :], claims)
    if _are_probabilities(scores):
        return f"its scores are probabilities already: leave out --score-format {claims.score_format}"
    if len(scores) < _MANY_BOXES or scores.shape[1] < 2:
        return None
    if claims.score_format == "logits":
        return _needs_a_softmax(scores) or _unnamed_sigmoid_background(scores, claims)
    return _needs_a_sigmoid(scores) or _unnamed_background(_softmax(scores), claims)


def _softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))


def _is_in_range(scores: np.ndarray) -> bool:
    return bool(scores.min() >= -SCORE_TOLERANCE and scores.max() <= 1 + SCORE_TOLERANCE)


def _sums_to_one(scores: np.ndarray) -> bool:
    return scores.shape[1] > 1 and np.ptp(scores) > 0 and np.allclose(scores.sum(1), 1, atol=10 * SCORE_TOLERANCE)


def _are_probabilities(scores: np.ndarray) -> bool:
    """An untrained head's logits may lie in [0, 1] too, but they neither fill that range nor pile up against 0."""
    low, high = scores.min(), scores.max()
    return _is_in_range(scores) and low >= 0 and (high - low > 0.5 or low < high / 100 or _sums_to_one(scores))


def _background(probabilities: np.ndarray) -> int | None:
    """Return the first or the last column, if most boxes are sure of it."""
    classes = probabilities.shape[1]
    dominant = _DOMINANT_AMONG_MANY if classes >= _MANY_CLASSES else _DOMINANT_AMONG_FEW
    return next((column for column in (0, classes - 1) if np.median(probabilities[:, column]) > dominant), None)


def _no_probabilities(scores: np.ndarray, claims: Claims) -> str | None:
    if _is_in_range(scores):
        return None
    remedy = "pass --score-format logits or softmax" if claims.raw_scores else "apply their sigmoid with --head FILE.py"
    cause = f"If they are logits, {remedy}. Else check --layout and the class count"
    if claims.has_own_head:
        cause = "With --head, decode() must apply the sigmoid or the softmax"
    return f"its scores run from {scores.min():.3g} to {scores.max():.3g}, so they are no probabilities. {cause}"


def _unnamed_background(probabilities: np.ndarray, claims: Claims) -> str | None:
    if len(probabilities) < _MANY_BOXES or not _sums_to_one(probabilities):
        return None
    column = _background(probabilities)
    if column in (None, claims.background_class):
        return None
    cause = f"pass --background-class {column}" if claims.raw_scores else "leave it out with --head FILE.py"
    if claims.has_own_head:
        cause = "leave it out of the scores that decode() returns for --head"
    return f"most of its boxes are sure of class {column}, which is probably the background: {cause}"


def _unnamed_sigmoid_background(logits: np.ndarray, claims: Claims) -> str | None:
    medians = np.median(logits, 0)
    column = int(medians.argmax())
    is_alone = medians[column] > _SURE and np.delete(medians, column).max() < 0
    if not is_alone or column not in (0, len(medians) - 1) or column == claims.background_class:
        return None
    return (
        f"most of its boxes are sure of class {column}, which is probably the background: "
        f"pass --background-class {column}, and --score-format softmax if it was trained with one"
    )


def _needs_a_softmax(logits: np.ndarray) -> str | None:
    """A background can have a sigmoid too, as in TensorFlow's SSD. It is then low wherever another class is high."""
    column = _background(_softmax(logits))
    is_normalized = np.ptp(np.logaddexp.reduce(logits, 1)) < SCORE_TOLERANCE and np.ptp(logits, axis=0).max() > 1
    if column is not None:
        has_object = np.delete(logits, column, 1).max(1) > 0
        is_both = has_object & (logits[:, column] > 0)
        if is_normalized or is_both.sum() > max(has_object.sum() / 2, 2):
            return (
                f"class {column} outweighs the others in most boxes, as a softmax's background does: "
                f"pass --score-format softmax --background-class {column}"
            )
    return "its logits are those of a softmax: pass --score-format softmax" if is_normalized else None


def _needs_a_sigmoid(logits: np.ndarray) -> str | None:
    if np.median(logits.max(1)) > _UNLIKELY or _background(_softmax(logits)) is not None:
        return None
    return (
        "every class is unlikely in most boxes and none is a background, so a softmax would make up detections: "
        "pass --score-format logits"
    )
