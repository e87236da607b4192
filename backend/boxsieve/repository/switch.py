"""Making a revision current: what moves where, and what is pruned. The caller holds the repository's locks."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from boxsieve.core.errors import BoxsieveError
from boxsieve.core.files import MARKER, replacing
from boxsieve.repository.folders import (
    DRAFT,
    PARTS,
    Move,
    copy_permissions,
    move_at_once,
)
from boxsieve.repository.manifest import read_marker, sha256_of, write_marker
from boxsieve.repository.revisions import HISTORY, Revision, read_current, read_revisions
from boxsieve.tensorrt.script import BUILD_SCRIPT, build_script

_NAMED_FILES = 5


def check_names(repository: Path, name: str, models: Sequence[str]) -> None:
    owners = {model: each.name for each in read_current(repository).values() for model in each.models}
    for model in models:
        if os.path.lexists(repository / model) and owners.get(model) != name:  # the file system knows if case matters
            whose = f"belongs to {owners[model]}" if model in owners else "export did not write"
            raise BoxsieveError(
                f"{name} needs a model {model}, which {whose} in {repository}: choose another --name, or another folder"
            )


def _last_numbers(repository: Path) -> dict[str, int]:
    recorded = (read_marker(repository) or {}).get("last_revisions", {})
    found = {name: read_revisions(repository, name)[-1].number for name in read_current(repository)}
    return {name: max(recorded.get(name, 0), found.get(name, 0)) for name in recorded | found}


def next_number(repository: Path, name: str) -> int:
    return _last_numbers(repository).get(name, 0) + 1


def make_current(repository: Path, new: Revision, scratch: Path, keep: int, report: Callable[[str], None]) -> None:
    check_names(repository, new.name, new.models)
    parts, earlier = scratch / PARTS, read_revisions(repository, new.name)
    parts.mkdir()
    old = next((each for each in earlier if each.is_current), None)
    moves, notes = _shared_file_moves(repository, new, parts)

    if old is not None and new.folder == scratch / DRAFT:
        _inherit_permissions(old, new)
    older = [each for each in earlier if each.number != new.number]
    # After a rollback, the one that has been serving has a low number, and is the likeliest to be wanted back.
    surplus = [each for each in older[: max(len(older) - keep + 1, 0)] if keep == 1 or not each.is_current]
    pruned, kept_notes = _prunable(repository, surplus, old)
    moves += _revision_moves(repository, old, new, pruned, parts)
    # The marker leaves first and comes last, so that a mount of a folder that a kill left half changed shows no export.
    marker = repository / MARKER
    unmark = [(marker, parts / "removed-marker")] if marker.exists() else []
    move_at_once(repository, scratch, [*unmark, *sorted(moves, key=lambda move: move[1] == marker)])

    if old is not None and old not in pruned:
        notes.insert(0, f"Revision {old.number} of {old.name} is now in {_shelf(repository, old)}")
    if pruned:
        notes.append(f"Removed revision {', '.join(str(each.number) for each in pruned)} of {new.name}")
    if others := [name for name in read_current(repository) if name != new.name]:
        notes.append(f"Kept {', '.join(others)} in {repository}")
    for note in notes + kept_notes:
        report(note)


def _shelf(repository: Path, revision: Revision) -> Path:
    return repository / revision.name / HISTORY / str(revision.number)


def _prunable(repository: Path, surplus: Sequence[Revision], old: Revision | None) -> tuple[list[Revision], list[str]]:
    """Return those of `surplus` that may go. Also say why others stay, and what the user leaves behind in `old`."""
    pruned, notes = [], []
    for each in [*surplus, *([old] if old and old not in surplus else [])]:
        subject, shelf, theirs = f"Revision {each.number} of {each.name}", _shelf(repository, each), each.users_files()
        if shelf.exists():
            theirs += sorted({*os.listdir(shelf)} - {*each.models, each.manifest.file_name})
        if each.manifest.files is None:
            notes.append(f"{subject} does not record which files are yours, so it stays until you delete {shelf}")
        elif theirs:
            named = ", ".join(theirs[:_NAMED_FILES]) + (", ..." if len(theirs) > _NAMED_FILES else "")
            notes.append(
                f"{subject} has your files or edits, which the current revision does not take over. "
                f"They stay in {shelf}: {named}"
            )
        elif each in surplus and each.is_held():
            notes.append(f"{subject} stays, since a server is using it")
        elif each in surplus:
            pruned.append(each)
    return pruned, notes


def _inherit_permissions(old: Revision, new: Revision) -> None:
    """Each path gets those of the one that it replaces, or else those of another folder or config."""
    any_model = old.folder / old.models[0]
    for path in new.folder.rglob("*"):
        same = old.folder / path.relative_to(new.folder)
        copy_permissions(same if same.exists() else any_model if path.is_dir() else any_model / "config.pbtxt", path)


def _revision_moves(
    repository: Path, old: Revision | None, new: Revision, pruned: Sequence[Revision], parts: Path
) -> list[Move]:
    """The history lies within the current photo model. So it waits in `parts` while the models change places."""
    home, history = repository / new.name / HISTORY, parts / HISTORY
    moves = []
    if home.exists():
        moves.append((home, history))
    else:
        history.mkdir()
        copy_permissions(repository, history)
    if old is not None:
        shelf = history / str(old.number)
        if not _shelf(repository, old).exists():
            (parts / "shelf").mkdir()
            copy_permissions(repository, parts / "shelf")
            moves.append((parts / "shelf", shelf))
        moves += [(repository / entry, shelf / entry) for entry in (*old.models, old.manifest.file_name)]

    is_shelved = new.folder == _shelf(repository, new)
    source, entries = history / str(new.number) if is_shelved else new.folder, (*new.models, new.manifest.file_name)
    moves += [(source / entry, repository / entry) for entry in entries]
    emptied = [new] if is_shelved and {*os.listdir(new.folder)} == {*entries} else []
    gone = {str(each.number) for each in (*pruned, *emptied)}
    moves += [(history / number, parts / f"removed-{number}") for number in gone]

    if {*(os.listdir(home) if home.exists() else ()), *([str(old.number)] if old else ())} - gone:
        if new.name not in new.models:
            raise BoxsieveError(f"{new.folder / new.name} is missing, so that revision cannot be made current")
        moves.append((history, home))
    return moves


def _shared_file_moves(repository: Path, new: Revision, parts: Path) -> tuple[list[Move], list[str]]:
    """Write the marker, the build script, and the manifests that format 1 lacks."""
    folder, notes = parts / "shared", []
    folder.mkdir()
    current = read_current(repository)
    for each in current.values():
        if each.manifest.plans is None:
            replace(each.manifest, plans=each.plans()).write(folder)

    script, written_sha256 = repository / BUILD_SCRIPT, (read_marker(repository) or {}).get("build_script_sha256")
    new_sha256 = None
    if recipes := [recipe for _, each in sorted((current | {new.name: new}).items()) for recipe in each.plans()]:
        with replacing(folder / BUILD_SCRIPT) as path:
            path.write_text(build_script(recipes), encoding="utf-8")
        (folder / BUILD_SCRIPT).chmod(0o755)
        new_sha256 = sha256_of(folder / BUILD_SCRIPT)
    last = _last_numbers(repository)
    write_marker(folder, last | {new.name: max(new.number, last.get(new.name, 0))}, new_sha256)

    moves = []
    if script.exists() and new_sha256 == written_sha256:  # no plan has changed, so any edits still hold
        (folder / BUILD_SCRIPT).unlink(missing_ok=True)
    elif script.exists() and sha256_of(script) != written_sha256:
        copies = (script.with_name(f"{BUILD_SCRIPT}.{index}") for index in range(1, len(os.listdir(repository)) + 1))
        moves.append((script, next(each for each in copies if not each.exists())))
        notes.append(f"The earlier {BUILD_SCRIPT} may have your edits, so it is now {moves[0][1]}")
    elif script.exists():
        moves.append((script, parts / "removed-script"))
    for path in folder.iterdir():
        copy_permissions(repository / path.name, path)
        moves.append((path, repository / path.name))
    return moves, notes
