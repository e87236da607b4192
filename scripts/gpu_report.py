"""Run everything that needs a GPU, on the packages that are present, and write one report. Use an idle GPU.

The status is 0 if every chosen part passed, 1 if one failed or there is no GPU, and else 3: some were skipped.
"""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpu_parts import GATE, Part, parts
from offline_environment import ARCHIVES, ROOT, make_environment

PASSED, SKIPPED, FAILED = "passed", "SKIPPED", "FAILED"
_GRACE_SECONDS = 10  # for a part to stop its servers
_LEAST_SHARE = 0.1  # of its time limit: with less of the budget left, a part does not start
_MISSING = """
import importlib.util, sys
def is_present(need):
    name, _, too_new = need.partition("<")
    try:
        if too_new:
            return int(importlib.import_module(name).__version__.split(".")[0]) < int(too_new)
        return importlib.import_module(name) if "." in name else importlib.util.find_spec(name)
    except Exception:
        return False
for need in sys.argv[1:]:
    if not any(map(is_present, need.split(" or "))):
        print(need)
"""


class Report:
    """It grows on disk as the parts run, so that a run that is killed leaves what it had."""

    def __init__(self, path: Path, tools: Path, ends: float) -> None:
        self._path, self._ends = path, ends
        self._environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}
        path.write_text("")

    def write(self, text: str) -> None:
        print(text, flush=True)
        with self._path.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def run(self, part: Part) -> str:
        """Return the verdict, and after a colon its cause."""
        self.write(f"\n## {part.title} (`{part.name}`)\n")
        if missing := self._missing(part):
            verdict = f"{SKIPPED}: this machine lacks {', '.join(missing)}"
        elif (left := self._ends - time.monotonic() - _GRACE_SECONDS) < _LEAST_SHARE * part.seconds:
            verdict = f"{SKIPPED}: the budget is spent"
        else:
            verdict = self._execute(part, min(part.seconds, left))
        self.write(verdict)
        return verdict

    def _missing(self, part: Part) -> list[str]:
        command = ["python", "-c", _MISSING, *part.modules]
        missing = subprocess.check_output(command, env=self._environment, cwd=ROOT, text=True).splitlines()
        if "pytriton" in missing and self._has("tritonserver"):
            missing.remove("pytriton")
        return missing if self._has(part.command[0]) else [*missing, part.command[0]]

    def _has(self, program: str) -> bool:
        return shutil.which(program, path=self._environment["PATH"]) is not None

    def _execute(self, part: Part, seconds: float) -> str:
        self.write(f"```\n$ {shlex.join(part.command)}")
        start, started = self._path.stat().st_size, time.monotonic()
        status = _run_for(seconds, part.command, {**self._environment, **part.variables}, self._path)
        output = self._path.read_bytes()[start:].decode(errors="replace")
        print(output, end="")
        self.write("```\n" if output.endswith("\n") or not output else "\n```\n")
        if status is None:
            return f"{FAILED}: stopped after {seconds:.0f} s"
        if status:
            return f"{FAILED}: status {status}"
        if not re.search(part.proof, output):
            return f"{FAILED}: it ended without doing its work"
        counts = [f"{time.monotonic() - started:.0f} s", *re.findall(r"\b\d+ skipped\b", output)[-1:]]
        if missed := len(re.findall(r"\| MISSED\b", output)):
            counts.append(f"{missed} of its targets MISSED")
        return f"{PASSED}: {', '.join(counts)}"


def _run_for(seconds: float, command: Sequence[str], environment: Mapping[str, str], log: Path) -> int | None:
    """Return the status, or None if the time ran out."""
    with log.open("ab") as file:
        process = subprocess.Popen(
            command, env=environment, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=file, stderr=file, process_group=0
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        for number in (signal.SIGINT, signal.SIGKILL):  # the first has pytest show its failures so far
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_GRACE_SECONDS)


def run_parts(report: Report, gate: Part, chosen: Sequence[Part]) -> int:
    verdicts = {gate.name: report.run(gate)}
    has_gpu = verdicts[gate.name].startswith(PASSED)
    for part in chosen:
        # A part that needs no package can show why there is no GPU.
        verdicts[part.name] = report.run(part) if has_gpu or not part.modules else f"{SKIPPED}: no usable GPU"
    report.write("\n## Summary\n\n" + "\n".join(f"- `{name}` {verdict}" for name, verdict in verdicts.items()))
    kinds = [verdicts[part.name].partition(":")[0] for part in chosen]
    report.write(f"\n{kinds.count(PASSED)} of the {len(chosen)} chosen parts passed.")
    if rest := [part.name for part, kind in zip(chosen, kinds, strict=True) if kind != PASSED]:
        report.write(f"For the others: --parts {' '.join(rest)}")
    return 1 if not has_gpu or FAILED in kinds else 3 if rest else 0


def _commit() -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    return "unknown"


def main() -> int:
    started, names = time.monotonic(), [part.name for part in parts(Path())]
    parser = argparse.ArgumentParser(prog="scripts/gpu_report.sh", description=__doc__)
    add = parser.add_argument
    add("out", nargs="?", type=Path, default=ROOT / "out" / "gpu-report", metavar="DIR", help="default: out/gpu-report")
    add("--parts", nargs="+", choices=names, default=names, metavar="NAME", help=f"default: {' '.join(names)}")
    add("--budget", type=float, default=570, metavar="S", help="end within this many seconds (default: %(default)s)")
    add("--archives", type=Path, metavar="DIR", help="those of scripts/pack_offline.py (default: build/offline)")
    add("--work", type=Path, default=ROOT / "build" / "gpu-report", metavar="DIR", help="where they are unpacked")
    arguments = parser.parse_args()
    if not arguments.budget > 0:
        parser.error(f"--budget: expected a positive number of seconds, got {arguments.budget}")
    if arguments.archives and not arguments.archives.is_dir():
        parser.error(f"--archives: {arguments.archives} is not a folder")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # which stops the running part too

    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    tools, notes = make_environment(arguments.work.resolve(), arguments.archives or ARCHIVES)
    report = Report(out / "report.md", tools, started + arguments.budget)
    report.write(f"# boxsieve on a GPU\n\n{time.strftime('%F %R UTC', time.gmtime())}, commit {_commit()}\n")
    report.write("\n".join(f"- {note}" for note in (f"Packages of {sys.executable}", *notes)))
    by_name = {part.name: part for part in parts(out)}
    status = run_parts(report, GATE, [by_name[name] for name in dict.fromkeys(arguments.parts)])
    print(f"The report is {out / 'report.md'}", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
