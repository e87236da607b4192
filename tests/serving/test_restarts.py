"""Triton crashes, and `Server` and `boxsieve serve` start it again."""

import contextlib
import os
import random
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher import supervisor
from boxsieve.launcher.probes import children, is_handling_a_crash
from boxsieve.launcher.server import Server
from boxsieve.launcher.triton_process import TritonCommand
from tests.serving.live import PATIENCE, Client, model_processes, processes, regions, wait_for
from tests.serving.test_server import FREE_PORTS, SERVE, assert_nothing_is_left, launch
from tests.serving.traffic import separate_boxes

BOXES = separate_boxes([0.9] * 50)
READY_AGAIN = "Triton is ready again"
POLLING = ["--model-control-mode=poll", "--repository-poll-secs=3600"]  # each start then sees what was added


@pytest.fixture
def one_model(tmp_path):
    write_model(tmp_path, operator_config("nms", "efficient_nms", instances=1))
    return tmp_path


def assert_it_answers(grpc_url):
    with Client(grpc_url, channel_args=[("grpc.use_local_subchannel_pool", 1)]) as client:  # with no backoff behind it
        assert client.ask("nms", BOXES)["num_detections"] == 50


@pytest.mark.skipif(bool(shutil.which("tritonserver")), reason="the crash is the embedded Triton's")
def test_a_crash_from_expired_deadlines_is_survived_with_nobody_in_wait(one_model, caplog):
    inputs = [grpc.InferInput(name, array.shape, "FP32").set_data_from_numpy(array) for name, array in BOXES.items()]
    with Server([one_model]) as server:
        first, grpc_url, old_regions = server.pid, server.grpc_url, regions(server)
        gave_up = []

        def ask_impatiently(seed):
            deadlines = random.Random(seed)
            with Client(grpc_url) as client:
                while server.pid == first and not gave_up:
                    with contextlib.suppress(InferenceServerException):
                        client.infer("nms", inputs, client_timeout=deadlines.uniform(0, 0.01))

        with ThreadPoolExecutor(12) as pool, contextlib.ExitStack() as finish:
            finish.callback(gave_up.append, True)
            clients = pool.map(ask_impatiently, range(12))
            wait_for(lambda: READY_AGAIN in server.log())
        list(clients)
        assert_it_answers(grpc_url)
        assert "and boxsieve is starting it again" in caplog.text
        assert not processes(first)
        assert len(regions(server)) == len(old_regions) == 1
        assert regions(server) != old_regions


def test_a_killed_model_process_is_started_again(one_model, monkeypatch):
    monkeypatch.setattr(supervisor, "_WATCH_SECONDS", 0.1)
    with Server([one_model]) as server:
        first, (model,) = server.pid, model_processes(server, "nms")
        os.kill(model, signal.SIGKILL)
        wait_for(lambda: READY_AGAIN in server.log())
        assert_it_answers(server.grpc_url)
        assert f"process ({model}) ended with 'Killed'" in server.log()
        assert not processes(first)
        assert len(regions(server)) == 1


@pytest.mark.parametrize("crash", [signal.SIGSEGV, signal.SIGABRT])
def test_a_triton_that_hangs_in_its_crash_handler_is_killed_and_started_again(crash, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_WATCH_SECONDS", 0.02)
    program = (
        f"import ctypes, signal, threading; libc = ctypes.CDLL(None); libc.signal({crash}, libc.pause)\n"
        f"threading.Thread(target=signal.raise_signal, args=[{crash}]).start()"
    )
    log = tmp_path / "log"
    launch = TritonCommand([sys.executable, "-c", program], os.environ, None, "unused", log, False)
    running = supervisor.Supervisor(launch, lambda _: None, "127.0.0.1:0")
    running.start()
    try:
        running.ready.result()
        wait_for(lambda: READY_AGAIN in log.read_text())
    finally:
        running.stop(lambda _: None)
    assert log.read_text().startswith("Triton has crashed and hangs in its crash handler")


def test_a_thread_that_blocks_all_signals_is_no_crash():
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        assert not is_handling_a_crash(os.getpid())
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGSEGV])
        assert is_handling_a_crash(os.getpid())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def test_serve_as_a_containers_first_process_leaves_no_zombie_after_a_crash(one_model, capfd):
    adopting_orphans = f"import ctypes; ctypes.CDLL(None).prctl(36, 1); {SERVE[2]}"  # PR_SET_CHILD_SUBREAPER
    with launch([sys.executable, "-c", adopting_orphans, "serve", one_model, *FREE_PORTS]) as launched:
        grpc_url, _, _ = launched.addresses()
        os.kill(launched.triton, signal.SIGKILL)
        log = []
        wait_for(lambda: log.append(capfd.readouterr().err) or READY_AGAIN in "".join(log))
        assert "Triton ended with 'Killed', and boxsieve is starting it again" in "".join(log)
        assert_it_answers(grpc_url)
        (second,) = children(launched.process.pid)
        launched.process.terminate()
        assert launched.process.wait(PATIENCE) == 0
    assert_nothing_is_left(launched._replace(triton=second))


def test_only_five_failed_starts_in_a_row_end_the_server(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_PAUSE_SECONDS", 0)
    failures, log = [], supervisor.Supervisor.report
    broken = tmp_path / "broken"

    def mend_after_four(self, event):
        log(self, event)
        if "did not start" in event:
            failures.append(event)
            if len(failures) == 4:
                broken.rmdir()

    monkeypatch.setattr(supervisor.Supervisor, "report", mend_after_four)
    with Server([tmp_path], triton_arguments=POLLING) as server:
        broken.mkdir()
        os.kill(server.pid, signal.SIGKILL)
        wait_for(lambda: READY_AGAIN in server.log())
        broken.mkdir()
        os.kill(server.pid, signal.SIGKILL)
        with pytest.raises(BoxsieveError, match=r"'Killed', and 5 starts in a row failed: .*broken"):
            server.wait()
    assert len(failures) == 4 + 5


def test_a_triton_that_is_told_to_stop_stays_stopped(tmp_path):
    with Server([tmp_path]) as server:
        os.kill(server.pid, signal.SIGTERM)
        assert server.wait() == 0
        assert not processes(server.pid)


def test_leaving_the_block_during_a_restart_leaves_nothing(tmp_path):
    with Server([tmp_path], triton_arguments=POLLING) as server:
        version = write_model(tmp_path, {"name": "slow", "backend": "python"}) / "1"
        (version / "model.py").write_text(f"import time; time.sleep({2 * PATIENCE})")
        first = server.pid
        os.kill(first, signal.SIGKILL)
        wait_for(lambda: server.pid != first and len(processes(server.pid)) > 1 and regions(server))
        taken = regions(server)
    wait_for(lambda: not processes(server.pid))
    assert not any(map(Path.exists, taken))


def test_a_stop_that_meets_a_start_half_way_ends_that_triton(tmp_path, monkeypatch):
    is_starting, start, saw_the_stop = threading.Event(), supervisor.TritonProcess, []
    with Server([tmp_path]) as server:

        def start_once_stopping(launch):
            is_starting.set()
            saw_the_stop.append(server._supervisor.stopping.wait(20))
            return start(launch)

        monkeypatch.setattr(supervisor, "TritonProcess", start_once_stopping)
        first = server.pid
        os.kill(first, signal.SIGKILL)
        assert is_starting.wait(PATIENCE)
    assert saw_the_stop == [True]
    assert server.pid != first
    assert not processes(server.pid)
