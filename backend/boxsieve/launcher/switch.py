"""Taking a running Triton from one set of models to the next, with no request lost.

Triton polls the snapshot. Its API for loading models would be simpler, but whoever has that API's key can run code in
the server, and every user of the machine can read a command line.
"""

import base64
import collections
import io
import json
import logging
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.launcher.plan_checks import check_plans
from boxsieve.launcher.private_names import ShownModel, public_name
from boxsieve.launcher.probes import ask, children
from boxsieve.launcher.readiness import ModelProcesses, load_errors, still_loading
from boxsieve.launcher.snapshot import Snapshot
from boxsieve.launcher.triton_process import TritonProcess

POLL_SECONDS = 1  # the least that Triton takes
_LOOK_SECONDS = 0.1
_SILENT_SECONDS = 30  # after which a Triton that loads nothing has stopped polling
_DRAIN_SECONDS = 60
_WARM_UP_SECONDS = 600


class TritonGoneError(Exception):
    """Triton has ended, or is about to."""


class Switch:
    """Use it while `triton` keeps its log. After `TritonGoneError`, the snapshot is left as it was at that moment."""

    def __init__(self, snapshot: Snapshot, triton: TritonProcess, http_url: str, stopping: threading.Event) -> None:
        self._snapshot, self._triton, self._http_url, self._stopping = snapshot, triton, http_url, stopping
        self._log_start, self._old_children = triton.log_end(), set(children(triton.pid))
        self._replaced: set[str] = set()  # the public names that have gone to other steps
        self._is_on_trial = True

    def to(self, models: Mapping[str, ShownModel], photo_model: str) -> None:
        """Load these beside the old ones, and give them the public names. If that fails, go back and raise."""
        old = dict(self._snapshot.shown)
        for name, model in models.items():
            if missing := [step for step in model.steps if step not in models]:
                raise BoxsieveError(f"it has no model {missing[0]}, which is a step of {name}")
        private = {name: models[name] for name in models.keys() - old.keys() if public_name(name) != name}
        try:
            self._load(private)
            check_plans(self._http_url, private)
            for name in private:
                if public_name(name) == photo_model:
                    self._warm_up(name, models)
            self._publish(models)
        except (BoxsieveError, OSError):
            self._publish(old)
            self._abandon(self._snapshot.shown.keys() - old.keys())
            raise
        self._is_on_trial = False
        self._triton.spared -= {pid for pid, child in children(self._triton.pid).items() if child.status is None}

    def retire_all_but(self, models: Collection[str]) -> None:
        """An ensemble looks up its steps only as a request enters it, so they must outlast its last request."""
        shown = self._snapshot.shown
        self._wait_until_unloaded(self._replaced, self._log_start)
        while old := shown.keys() - models:
            start, outermost = self._triton.log_end(), old - {step for name in old for step in shown[name].steps}
            self._snapshot.hide(outermost)
            self._wait_until_unloaded(outermost, start)

    def _publish(self, models: Mapping[str, ShownModel]) -> None:
        shown = self._snapshot.shown
        self._replaced = {name for name in shown.keys() & models.keys() if shown[name].steps != models[name].steps}
        self._load({name: models[name] for name in self._replaced | (models.keys() - shown.keys())})

    def _load(self, models: Mapping[str, ShownModel]) -> None:
        start, processes = self._triton.log_end(), ModelProcesses(self._triton, [], self._triton.log_end())

        def is_done() -> bool:
            log = self._triton.log(start)
            if errors := [error for error in load_errors(log) if any(name in error for name in models)]:
                raise BoxsieveError(errors[0])
            if still_loading(log):
                processes.check()
            return _count("loaded", log).keys() >= models.keys()

        self._snapshot.show(models)
        while not self._wait_until(is_done, _SILENT_SECONDS):
            if names := still_loading(self._triton.log(start)):
                logging.getLogger(__name__).warning("boxsieve is still waiting for Triton to load %s", ", ".join(names))
            elif not self._wait_until(is_done, 3 * POLL_SECONDS):
                logging.getLogger(__name__).warning("Triton has stopped loading models, so boxsieve kills it")
                self._triton.kill()
                raise TritonGoneError

    def _warm_up(self, name: str, models: Mapping[str, ShownModel]) -> None:
        """A network's first run is slow. Two photos for each instance very likely reach them all."""
        configs = [models[each].config for each in (name, *models[name].steps)]
        instances = max(sum(group.count for group in each.instance_group) for each in configs if each) or 1
        path, body = f"/v2/models/{name}/infer", _photo_request()
        with ThreadPoolExecutor(instances) as pool:
            calls = [
                pool.submit(ask, self._http_url, "POST", path, body, _WARM_UP_SECONDS) for _ in range(2 * instances)
            ]
        self._look()
        for status, page in (call.result() for call in calls):
            if status == HTTPStatus.INTERNAL_SERVER_ERROR:  # a refusal, as by a limit, is no fault of the model's
                raise BoxsieveError(f"it fails on a photo: {page}")

    def _abandon(self, names: set[str]) -> None:
        """Return once their names are free again. Some may be loading yet, and others may never have begun."""

        def are_gone() -> bool:
            log = self._triton.log(self._log_start)
            return not still_loading(log) and not names & (_count("loaded", log) - _count("unloaded", log)).keys()

        self._snapshot.hide(names)
        self._wait_until(lambda: False, 2 * POLL_SECONDS)
        self._wait_until(are_gone, _DRAIN_SECONDS)

    def _wait_until_unloaded(self, names: set[str], log_start: int) -> None:
        self._wait_until(lambda: _count("unloaded", self._triton.log(log_start)).keys() >= names, _DRAIN_SECONDS)

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            self._stopping.wait(_LOOK_SECONDS)
            self._look()
        return True

    def _look(self) -> None:
        if self._stopping.is_set() or self._triton.poll() is not None:
            raise TritonGoneError
        if self._is_on_trial:
            self._triton.spared |= children(self._triton.pid).keys() - self._old_children


def _count(event: str, log: str) -> collections.Counter[str]:
    return collections.Counter(re.findall(rf"""^[^\]]*\] "?successfully {event} '(.+?)'""", log, re.MULTILINE))


def _photo_request() -> str:
    file = io.BytesIO()
    import_extra("PIL.Image", "client").radial_gradient("L").resize((640, 480)).convert("RGB").save(file, "JPEG")
    photo = {
        "name": "image",
        "datatype": "BYTES",
        "shape": [1, 1],
        "data": [base64.b64encode(file.getvalue()).decode()],
    }
    return json.dumps({"parameters": {"image_encoding": "base64"}, "inputs": [photo]})
