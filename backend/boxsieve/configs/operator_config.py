"""The config of an operator model, as the plain data that `config_text.render` writes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from boxsieve.configs.scheduling import INSTANCES, MAX_BATCH_SIZE, scheduling
from boxsieve.ops import OPERATORS
from boxsieve.steps.tensors import FP16, SERVED, inputs_of


def operator_config(
    name: str,
    operator: str,
    parameters: Mapping[str, Any] | None = None,
    *,
    ignore_request_parameters: bool = False,
    fp16_inputs: Collection[str] = (),
    input_dims: Mapping[str, Sequence[int]] | None = None,
    max_batch_size: int = MAX_BATCH_SIZE,
    instances: int = INSTANCES,
) -> dict[str, Any]:
    """Return the config of a model called `name` that runs `operator`, on a GPU where Triton has one.

    `parameters` holds the operator's keywords and any limits. For proposals, `anchors` holds the base anchors
    and `anchor_strides` their (x, y) strides; `generate_fpn_proposals` takes both per level, and its inputs are
    `scores_0`, `bbox_deltas_0`, `scores_1` and so on. Set `ignore_request_parameters` in each step of an
    ensemble but the last. `input_dims` replaces shapes, as in {"boxes": [-1, -1, 4]} for per-class boxes.
    """
    parameters, input_dims = dict(parameters or {}), input_dims or {}
    signature = OPERATORS[operator].signature.parameters
    keywords = {key: each.default for key, each in signature.items() if each.default is not each.empty} | parameters
    inputs = inputs_of(operator, keywords)
    if unknown := {*fp16_inputs, *input_dims} - {tensor.name for tensor in inputs}:
        raise ValueError(f"{operator} has no input called {', '.join(sorted(unknown))}")
    if ignore_request_parameters:
        parameters["ignore_request_parameters"] = True
    return {
        "name": name,
        "backend": "boxsieve",
        "max_batch_size": max_batch_size,
        "input": [
            {
                "name": tensor.name,
                "data_type": FP16 if tensor.name in fp16_inputs else tensor.data_type,
                "dims": list(input_dims.get(tensor.name, tensor.dims)),
                "allow_ragged_batch": tensor.is_bulk or None,  # or only requests of equal sizes are batched
                "optional": tensor.optional or None,
            }
            for tensor in inputs
        ],
        "output": [
            {"name": tensor.name, "data_type": tensor.data_type, "dims": tensor.dims}
            for tensor in SERVED[operator].outputs(keywords)
        ],
        **scheduling(instances=instances),
        "parameters": {"operator": operator, **parameters, "FORCE_CPU_ONLY_INPUT_TENSORS": "no"},
    }
