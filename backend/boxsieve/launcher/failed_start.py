"""Saying in one line why Triton did not start."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from boxsieve.launcher.triton_process import ending
from boxsieve.tensorrt.script import BUILD_SCRIPT

# What Triton's own TensorRT backend says of a plan from another version or card, and of a missing one.
_BAD_PLAN = re.compile(r"unable to create TensorRT engine|unable to load plan file|unable to find '[^']*\.plan'")


def cause_in_log(log: str, status: int, models: Sequence[Path]) -> str:
    errors = re.findall(r'^E\d{4} .*?\] "?(.*?)"?$', log, re.MULTILINE)
    errors = [error for error in errors if not error.startswith("CudaDriverHelper")]  # logged at each start on a CPU
    about_models = [error for error in errors if re.match("failed to load|Poll failed|Invalid", error)]
    if status < 0 and not about_models:
        return f"it {ending(status)}"
    causes = about_models or errors or log.splitlines()[-1:] or [f"it {ending(status)}"]
    cause = str(causes[0]).split("\\n")[0]  # the rest is a traceback
    failed = [model for model in models if cause.startswith(f"failed to load '{model.name}'")]
    if _BAD_PLAN.search(cause) and (command := _rebuilding(failed)):
        return f"{cause.rstrip('. ')}. Build the plans for this TensorRT and card: {command}"
    return cause


def _rebuilding(models: Sequence[Path]) -> str:
    exports = dict.fromkeys(model.parent for model in models if (model.parent / BUILD_SCRIPT).is_file())
    commands = []
    for export in exports:
        command, script = shlex.join(["boxsieve", "build", str(export)]), export.absolute() / BUILD_SCRIPT
        if b"--rebuild" in script.read_bytes():  # an older script keeps the plans that it finds
            command += f", or {shlex.join([str(script), '--rebuild'])}"
        commands.append(command)
    return "; ".join(commands)
