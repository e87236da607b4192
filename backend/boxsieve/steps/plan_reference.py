"""What a network gave at export for the trial's photo. A plan is held to it before it serves."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from boxsieve.core.errors import BoxsieveError

REFERENCE_FILE = "trial.npz"
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, _TIMES_THE_NOISE = 0.02, 0.01, 4
_VALUES_PER_BAND = 256
_FEWEST_VALUES = 5  # of a band whose median says anything

Arrays = Mapping[str, np.ndarray]


class PlanReference(NamedTuple):
    """Values are compared in bands of like size, so that a few high scores count as much as all the pixel coordinates.

    A band's median error may be 0.01, plus 2% of its values, plus four times what a little noise in the input causes.
    """

    inputs: Arrays  # flat. One that is shorter than its shape is repeated
    input_shapes: Arrays
    places: Arrays  # for each output, those of its flat values that are compared
    values: Arrays
    noise: Arrays  # how far each moved
    is_sorted: bool  # rounding reorders the rows of a graph that ranks them, so its values are sorted first

    @classmethod
    def of(
        cls, inputs: Arrays, input_shapes: Arrays, outputs: Arrays, noisy_outputs: Arrays, is_sorted: bool
    ) -> "PlanReference":
        places, values, noise = {}, {}, {}
        for name, output in outputs.items():
            flat = _flat(output, is_sorted)
            places[name] = np.concatenate([np.empty(0, np.intp), *map(_evenly_spaced, _bands(flat))])
            values[name] = flat[places[name]]
            noise[name] = np.abs(_flat(noisy_outputs[name], is_sorted)[places[name]] - values[name])
        return cls(inputs, input_shapes, places, values, noise, is_sorted)

    @classmethod
    def read(cls, folder: Path) -> "PlanReference | None":
        """Return None where there is none, as in a repository of format 1."""
        if not (folder / REFERENCE_FILE).is_file():
            return None
        groups: list[dict[str, np.ndarray]] = [{} for _ in cls._fields[:-1]]
        try:
            with np.load(folder / REFERENCE_FILE) as stored:
                for field, name, key in zip(stored["fields"], stored["names"], stored["keys"], strict=True):
                    groups[cls._fields.index(field)][str(name)] = stored[key]
                inputs, input_shapes, places, values, noise = groups
                return cls(inputs, input_shapes, places, values, noise, bool(stored["is_sorted"]))
        except Exception as error:  # a damaged archive fails in zipfile, zlib or NumPy
            raise BoxsieveError(f"{folder / REFERENCE_FILE} is damaged ({error}): export the detector again") from error

    def to_bytes(self) -> bytes:
        """A tensor's name may be any text, so the arrays are stored under numbers."""
        entries = [(field, *each) for field in self._fields[:-1] for each in getattr(self, field).items()]
        fields, names, arrays = zip(*entries, strict=True)
        file, keys = io.BytesIO(), [f"arr_{index}" for index in range(len(entries))]
        np.savez_compressed(file, *arrays, fields=fields, names=names, keys=keys, is_sorted=self.is_sorted)
        return file.getvalue()

    def feeds(self) -> dict[str, np.ndarray]:
        return {name: np.resize(flat, self.input_shapes[name]) for name, flat in self.inputs.items()}

    def difference(self, outputs: Arrays) -> str | None:
        """Return in words how these outputs for `feeds` differ by more than the tolerance."""
        for name in sorted(outputs.keys() & self.values.keys()):
            flat, places, expected = _flat(outputs[name], self.is_sorted), self.places[name], self.values[name]
            if places.max(initial=-1) >= flat.size:
                return f"'{name}' has only {flat.size:,} values"
            errors = np.nan_to_num(np.abs(flat[places] - expected), nan=np.inf, posinf=np.inf)
            bands, fewest = _bands(expected), _FEWEST_VALUES
            if bands and max(map(len, bands)) < fewest and outputs[name].dtype.kind == "f":
                # Such as a classifier's few scores, which count together. A count may change with rounding.
                bands, fewest = [*bands, np.arange(len(expected))], len(expected)
            for band in bands:
                size, error = np.median(np.abs(expected[band])), np.median(errors[band])
                noise = np.median(self.noise[name][band])
                allowed = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * size + _TIMES_THE_NOISE * noise
                if error > allowed and (len(band) >= fewest or not np.isfinite(error)):
                    return f"values of '{name}' near {size:.3g} are off by {error:.3g}, where {allowed:.3g} is allowed"
        return None

    def check(self, outputs: Arrays, plan: Path) -> None:
        if difference := self.difference(outputs):
            raise BoxsieveError(
                f"{plan} does not answer as its graph did in export's trial: {difference}. Build it again, or export "
                f"without --fp16. If you built it from another graph on purpose, delete {REFERENCE_FILE} beside it"
            )


def _flat(output: np.ndarray, is_sorted: bool) -> np.ndarray:
    flat = output.astype(np.float32).ravel()
    return np.sort(flat) if is_sorted else flat


def _bands(values: np.ndarray) -> list[np.ndarray]:
    """Return the places of the finite values, by powers of four. All below 1/16 share a band."""
    bands = np.where(np.isfinite(values), (np.frexp(np.maximum(np.abs(values), 1 / 32))[1] + 3) // 2, -2)
    found = (np.flatnonzero(bands == band) for band in range(-1, bands.max(initial=-2) + 1))
    return [places for places in found if len(places)]


def _evenly_spaced(places: np.ndarray) -> np.ndarray:
    return places[np.linspace(0, len(places) - 1, min(len(places), _VALUES_PER_BAND), dtype=int)]
