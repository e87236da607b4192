"""Running a compile in a process of its own.

LLVM and NVRTC cannot be interrupted, and hold locks that a fork would inherit.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

from boxsieve.core.compile_cache import seal, unseal
from boxsieve.core.errors import BoxsieveError
from boxsieve.core.undisturbed import undisturbed

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import answer_parent; answer_parent()"
_SEAL_NAME = "answer"
_ISOLATION = {"ignore_environment": "-E", "no_user_site": "-s"}  # `-I` sets both


def run_in_child(pickled_function: bytes) -> bytes | None:
    """Return the bytes that the function returns, or None if it raised or no Python can be started."""
    # In a program that embeds Python or is frozen, this is the program itself.
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return None
    isolation = [option for flag, option in _ISOLATION.items() if getattr(sys.flags, flag)]
    command, pipe, child = [sys.executable, *isolation, "-c", _PROGRAM, *map(str, sys.path)], subprocess.PIPE, None
    try:
        with undisturbed():  # a fork in between would keep the child's ends of the pipes open
            child = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        assert child.stdin and child.stdout
        unsent = memoryview(pickled_function)
        while unsent:
            unsent = unsent[child.stdin.write(unsent) :]
        answer = unseal(_SEAL_NAME, child.stdout.read())
        status = child.wait()
    except (BrokenPipeError, FileNotFoundError, PermissionError, BlockingIOError):
        answer, status = None, child.wait() if child else 0
    finally:
        if child:
            with child:
                child.kill()
    if answer is None and status < 0:  # as by Ctrl-C, which does not reach the thread that waits here
        raise BoxsieveError(f"the process that compiles boxsieve's code was stopped: {signal.strsignal(-status)}")
    return answer


def answer_parent() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    with open(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # so that nothing is printed into the answer
        function = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_stop_with_parent, daemon=True).start()
        answer.write(seal(_SEAL_NAME, function()))
    os._exit(0)  # freeing the compiler's objects one by one would take seconds


def _stop_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)
