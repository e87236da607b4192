"""A served detector against labelled photos, in COCO's figures."""

from boxsieve.evaluation.label_formats import read_labels
from boxsieve.evaluation.tally import Tally

__all__ = ["Tally", "read_labels"]
