"""Following the repositories' current revisions while Triton serves."""

import collections
import threading
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Self

from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.access import is_on, values_of
from boxsieve.launcher.readiness import with_rebuild_advice
from boxsieve.launcher.snapshot import HeldRevision, Snapshot
from boxsieve.launcher.supervisor import Supervisor
from boxsieve.launcher.switch import POLL_SECONDS, Switch, TritonGoneError
from boxsieve.launcher.triton_process import TritonProcess
from boxsieve.repository.revisions import Revision, current_revisions

POLLING_ARGUMENTS = [
    "--model-control-mode=poll",
    f"--repository-poll-secs={POLL_SECONDS}",
    "--strict-readiness=false",  # or a revision on trial would take the server out of its balancer
]
_LOOK_SECONDS = 0.5
_MOST_CRASHES = 2  # while one revision loads. The first may have had another cause


def check_can_watch(triton_arguments: Sequence[str]) -> None:
    """A switch has Triton poll, reads its log, and sends it photos over HTTP."""
    taken = [
        "--model-control-mode",
        "--repository-poll-secs",
        "--model-namespacing",
        "--model-config-name",
        "--log-file",
    ]
    clashes = [option for option in taken if values_of(option, triton_arguments)]
    for option in ("--log-info", "--log-error", "--allow-http"):
        clashes += [f"{option}={value}" for value in values_of(option, triton_arguments) if not is_on(value)]
    if clashes:
        raise BoxsieveError(f"--watch does not go with Triton's option {clashes[0]}")


class Watcher:
    """A thread that runs until the supervisor is stopping. It switches one detector at a time."""

    def __init__(self, snapshot: Snapshot, supervisor: Supervisor, http_url: str) -> None:
        self._snapshot, self._supervisor, self._http_url = snapshot, supervisor, http_url
        self._served_models = dict(snapshot.shown)
        self._refused: dict[str, Hashable] = {}  # by detector, the state of the files that did not load
        self._crashes = collections.Counter[Hashable]()
        self._unreadable: dict[Path, str] = {}
        self._switching = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="boxsieve-watcher", daemon=True)
        supervisor.before_start = self._wait_for_the_switch

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._supervisor.stopping.set()
        self._thread.join()

    def _wait_for_the_switch(self) -> None:
        with self._switching:
            pass

    def _run(self) -> None:
        while not self._supervisor.stopping.wait(_LOOK_SECONDS):
            for repository in self._snapshot.repositories.folders:
                try:
                    for revision in current_revisions(repository).values():
                        self._follow(repository, revision)
                    self._unreadable.pop(repository, None)
                except Exception as error:  # whatever has become of the folder, what is loaded goes on serving
                    if self._unreadable.get(repository) != str(error):
                        self._supervisor.report(f"Cannot follow {repository} for now: {error}")
                    self._unreadable[repository] = str(error)

    def _follow(self, repository: Path, current: Revision) -> None:
        name, served = current.name, self._snapshot.served.get(current.name)
        is_wanted = served.repository == repository if served else self._snapshot.repositories.names is None
        if not is_wanted:
            return
        if served and _identity(served.revision) == _identity(current):
            self._refused.pop(name, None)
            return
        # A revision is tried again when its files change, as when its plans are built or a config is mended.
        state = _identity(current), *((path, path.lstat().st_mtime_ns) for path in current.files())
        with self._switching:
            triton = self._supervisor.triton
            if self._refused.get(name) == state or triton is None or triton.is_loading or triton.poll() is not None:
                return
            try:
                self._switch(triton, repository, name)
            except TritonGoneError:
                self._crashes[state] += self._snapshot.served.get(name) is served
                if self._crashes[state] == _MOST_CRASHES:
                    del self._crashes[state]
                    self._refuse(current, state, f"Triton ended {_MOST_CRASHES} times while it was loading")
            except (BoxsieveError, OSError) as error:
                cause = with_rebuild_advice(str(error), [repository / model for model in current.models])
                self._refuse(current, state, cause)

    def _switch(self, triton: TritonProcess, repository: Path, name: str) -> None:
        snapshot = self._snapshot
        snapshot.remove_unused()
        new = snapshot.hold(repository, name)
        unused: HeldRevision | None = new
        triton.is_switching = True
        try:
            models = snapshot.models_with(snapshot.served | {name: new})
            switch = Switch(snapshot, triton, self._http_url, self._supervisor.stopping)
            switch.to(models, name)
            unused, snapshot.served[name] = snapshot.served.get(name), new
            self._served_models = {each: snapshot.shown[each] for each in models}
            self._supervisor.report(f"Revision {new.revision.number} of {name} is serving")
            switch.retire_all_but(models)
        except BoxsieveError as error:
            raise BoxsieveError(snapshot.in_users_terms(str(error), new)) from None
        finally:
            triton.is_switching = False
            if self._supervisor.stopping.is_set() and unused is not None:
                snapshot.push(unused.hold)  # Triton may still be answering with it
            else:
                self._show_what_is_served()
                if unused is not None:
                    unused.hold.close()

    def _show_what_is_served(self) -> None:
        """If Triton has ended half way through a switch, the next one starts from this."""
        shown = self._snapshot.shown
        self._snapshot.show({name: each for name, each in self._served_models.items() if shown.get(name) is not each})
        self._snapshot.hide(shown.keys() - self._served_models.keys())

    def _refuse(self, revision: Revision, state: Hashable, cause: str) -> None:
        self._refused[revision.name] = state
        served = self._snapshot.served.get(revision.name)
        instead = f", so revision {served.revision.number} goes on serving" if served else ""
        self._supervisor.report(f"Revision {revision.number} of {revision.name} did not load{instead}: {cause}")


def _identity(revision: Revision) -> tuple[int, str | None]:
    """A repository that is deleted and made anew starts from 1 again."""
    return revision.number, revision.manifest.exported
