"""Trying an operator step on its pipeline's shapes, so that export writes only models that accept them."""

from collections.abc import Mapping
from typing import Any

from boxsieve.core.errors import BoxsieveError
from boxsieve.steps.limits import OperatorLimits
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.operator_model import OperatorModel


def raised_limits(config: Mapping[str, Any], input_dims: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """Return the parameters that a full batch of these inputs needs, where the default limits would refuse it."""
    model_config = ModelConfig.from_fields(config)
    shapes = {name: (model_config.max_batch_size, *dims) for name, dims in input_dims.items()}
    try:
        needed = OperatorModel(model_config).limits_needed(shapes)
    except (ValueError, TypeError) as error:
        raise BoxsieveError(f"{model_config.name} would not work: {error}") from error
    defaults = OperatorLimits._field_defaults
    return {f"limit_{name}": size for name, size in needed._asdict().items() if size > defaults[name]}
