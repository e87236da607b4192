"""Short steps that neither a fork nor Ctrl-C may cut in two, such as importing Numba or loading machine code.

A fork would leave their locks held in the child, and Ctrl-C would leave Numba half set up for good.
"""

import contextlib
import logging  # noqa: F401 (its own hook for forks must come first, since a step may log while ours waits)
import os
import signal
import threading
from collections.abc import Iterator

_running = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_running.acquire, after_in_parent=_running.release, after_in_child=_running.release)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Forks in other threads, and Ctrl-C, take effect when the block has ended."""
    with _running:
        handler = signal.getsignal(signal.SIGINT)
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            yield  # Python raises nothing here
            return
        frames = []
        signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            if frames:
                handler(signal.SIGINT, frames[0])
