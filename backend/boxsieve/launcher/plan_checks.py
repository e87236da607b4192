"""Holding an ensemble's plans to export's trial. boxsieve's own steps do that at load, but NVIDIA's backend cannot."""

import contextlib
import http.client
import json
from collections.abc import Mapping

import numpy as np

from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.private_names import ShownModel
from boxsieve.steps.plan_reference import Arrays, PlanReference
from boxsieve.tensorrt.recipes import PLAN_FILE

_HEADER_LENGTH = "Inference-Header-Content-Length"
_SECONDS = 600


def check_plans(http_url: str, models: Mapping[str, ShownModel]) -> None:
    """Only a network that is a model of its own has its reference directly in its version folder."""
    for name, model in models.items():
        if reference := PlanReference.read(model.files / "1"):
            reference.check(_infer(http_url, name, reference.feeds()), model.files / "1" / PLAN_FILE)


def _infer(http_url: str, model: str, feeds: Arrays) -> Arrays:
    inputs = [
        {
            "name": name,
            "datatype": array.dtype.name.upper().replace("FLOAT", "FP"),
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in feeds.items()
    ]
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([header, *(array.tobytes() for array in feeds.values())])
    with contextlib.closing(http.client.HTTPConnection(http_url, timeout=_SECONDS)) as connection:
        try:
            connection.request("POST", f"/v2/models/{model}/infer", body, {_HEADER_LENGTH: str(len(header))})
            response = connection.getresponse()
            page = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise BoxsieveError(f"{model} gives no answer on the trial's photo: {error}") from error
    if response.status != http.HTTPStatus.OK:
        raise BoxsieveError(f"{model} fails on the trial's photo: {page.decode(errors='replace')}")
    outputs, start = {}, int(response.headers[_HEADER_LENGTH])
    for each in json.loads(page[:start])["outputs"]:
        end = start + each["parameters"]["binary_data_size"]
        outputs[each["name"]] = np.frombuffer(page[start:end], each["datatype"].replace("FP", "FLOAT").lower())
        start = end
    return outputs
