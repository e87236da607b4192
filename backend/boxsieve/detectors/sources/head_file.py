"""Running a user's head file. Whatever goes wrong in it is reported with the line or the key."""

import contextlib
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from boxsieve.core.errors import BoxsieveError

_FORMS = {"boxes": "[N,B,4]", "scores": "[N,B,C]", "keypoints": "[N,B,P,2 or 3]"}
_TO_PYTHON = {"__array__", "__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"}


class _FromThePhoto(torch.Tensor):
    """A tensor whose values differ with the photo. A trace would keep those of one photo, once Python has read them."""

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _TO_PYTHON:
            raise TypeError("a value of the outputs goes to Python or NumPy, where no trace can follow: stay in torch")
        return super().__torch_function__(function, types, args, kwargs)


class HeadFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        if not path.is_file():
            raise BoxsieveError(f"--head: expected a Python file that defines decode(outputs), but {path} is no file")
        with self._running():
            self._decode: Any = runpy.run_path(str(path)).get("decode")
        if not callable(self._decode):
            raise self.error("expected it to define a function decode(outputs)")

    def error(self, message: str) -> BoxsieveError:
        return BoxsieveError(f"{self._path}: {message}")

    def call(self, outputs: Mapping[str, torch.Tensor]) -> Any:
        listed = ", ".join(f"{name!r} {[int(size) for size in value.shape]}" for name, value in outputs.items())
        with self._running(f"\ndecode() got {listed}"):
            return self._decode(dict(outputs))

    def results(self, outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return what `decode` gives, checked."""
        given = self.call({name: torch.tensor(value).as_subclass(_FromThePhoto) for name, value in outputs.items()})
        if not isinstance(given, Mapping):
            raise self.error(f"expected decode() to return a dict of 'boxes' and 'scores', got {type(given).__name__}")
        for key, value in given.items():
            if key not in _FORMS:
                raise self.error(
                    f"decode() returns the key {key!r}: expected 'boxes', 'scores' and perhaps 'keypoints'"
                )
            if not isinstance(value, torch.Tensor):
                raise self.error(f"expected {key!r} to be a torch tensor {_FORMS[key]}, got {type(value).__name__}")
        for key in ("boxes", "scores"):
            if key not in given:
                raise self.error(f"decode() returns no {key!r}: expected it as {_FORMS[key]}")
        results = {key: given[key].as_subclass(torch.Tensor).detach().float().numpy() for key in _FORMS if key in given}
        self._check_shapes(results, images=len(next(iter(outputs.values()))))
        return results

    def _check_shapes(self, results: Mapping[str, np.ndarray], images: int) -> None:
        rows = results["boxes"].shape[1:2]
        for key, value in results.items():
            match key, value.shape[2:]:
                case ("boxes", (4,)) | ("scores", (_,)) | ("keypoints", (_, 2 | 3)):
                    if value.shape[:2] == (images, *rows) and value.size:
                        continue
            known = f"N = {images}" + (f" and B = {rows[0]}, as in 'boxes'" if key != "boxes" else "")
            raise self.error(f"expected {key!r} to be {_FORMS[key]} with {known}, got {list(value.shape)}")

    @contextlib.contextmanager
    def _running(self, context: str = "") -> Iterator[None]:
        """As for a script, the modules beside the file can be imported."""
        sys.path.insert(0, folder := str(self._path.resolve().parent))
        try:
            yield
        except Exception as error:
            frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == str(self._path)]
            place, cause = "", f"{type(error).__name__}: {error}"
            if frames:
                place, context = f", line {frames[-1].lineno}", f"\n  {frames[-1].line}{context}"
            elif isinstance(error, SyntaxError):
                place, cause = f", line {error.lineno}", f"{type(error).__name__}: {error.msg}"
            raise BoxsieveError(f"{self._path}{place}: {cause}{context}") from error
        finally:
            sys.path.remove(folder)
