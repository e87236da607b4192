"""The shapes that a finishing step takes, held against its config at load and against each request."""

from collections.abc import Mapping

from boxsieve.core.errors import BadValueError

# Without the batch axis. A letter is one size wherever it stands, and M counts the detections' rows.
Patterns = Mapping[str, tuple[int | str, ...]]


def bind_sizes(patterns: Patterns, shapes: Mapping[str, tuple[int, ...]], known: Mapping[str, int]) -> dict[str, int]:
    """Return the sizes of the letters, beside the `known` ones. In a shape, -1 stands for any size."""
    sizes = dict(known)
    for name, shape in shapes.items():
        if name not in patterns:
            continue
        wanted = [sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in patterns[name]]
        if len(shape) != len(wanted) or not all(map(_fits, shape, wanted)):
            form = ", ".join(map(str, wanted))
            raise BadValueError(name, f"expected shape [{form}] for each image, got {list(shape)}")
        sizes |= {axis: size for axis, size in zip(wanted, shape, strict=True) if isinstance(axis, str) and size != -1}
    return sizes


def _fits(size: int, wanted: int | str) -> bool:
    return (size != 0 or wanted == "M") if isinstance(wanted, str) else size in (-1, wanted)
