"""Models that the tests load beside the stock ones."""

import contextlib
import shutil
from pathlib import Path

from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.steps.model import Model
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.totals import Totals
from tests.serving.live import PATIENCE, wait_for


def build_step(config, device_id=None, totals=None, warn=print):
    """Load an operator model in this process."""
    return Model(ModelConfig.from_fields(config, device_id), totals or Totals(), warn)


def always_batching(config, size):
    """Make Triton wait until it has `size` images, so that what is merged does not depend on timing."""
    batching = {"preferred_batch_size": [size], "max_queue_delay_microseconds": PATIENCE * 10**6}
    return config | {"max_batch_size": size, "dynamic_batching": batching}


class Gate:
    """A model with the given config, whose instance can be kept busy for as long as a test needs."""

    def __init__(self, repository, config):
        self._folder = write_model(repository, config | {"backend": "python"})
        shutil.copy(Path(__file__).with_name("gated_model.py"), self._folder / "1" / "model.py")

    @contextlib.contextmanager
    def closed(self):
        (self._folder / "reached").unlink(missing_ok=True)
        (self._folder / "closed").touch()
        try:
            yield
        finally:
            (self._folder / "closed").unlink()

    def wait_until_reached(self):
        wait_for((self._folder / "reached").exists)


def two_step_ensemble(name, first, second):
    """Chain two `efficient_nms` models: the second scores the boxes that the first keeps by `second_scores`."""
    config = operator_config(name, "efficient_nms")
    boxes, scores = ({key: each[key] for key in ("name", "data_type", "dims")} for each in config["input"][:2])
    steps = [
        (first, {"boxes": "boxes", "scores": "scores"}, {"detection_boxes": "kept", "num_detections": "first_count"}),
        (
            second,
            {"boxes": "kept", "scores": "second_scores"},
            {each["name"]: each["name"] for each in config["output"]},
        ),
    ]
    return {
        "name": name,
        "platform": "ensemble",
        "max_batch_size": config["max_batch_size"],
        "input": [boxes, scores, scores | {"name": "second_scores"}],
        "output": [*config["output"], config["output"][0] | {"name": "first_count"}],
        "ensemble_scheduling": {
            "step": [
                {"model_name": model, "model_version": -1, "input_map": inputs, "output_map": outputs}
                for model, inputs, outputs in steps
            ]
        },
    }
