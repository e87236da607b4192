"""Order, memory, retries and cancelling, with one test body for both clients."""

import asyncio
import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from PIL import Image

from boxsieve.client import AsyncClient, BoxsieveError, Client, retries, session, window
from tests.client.stand_in import MODEL, find_painted, paint
from tests.serving.live import PATIENCE, wait_for

FULL = grpc.StatusCode.UNAVAILABLE, "Exceeds maximum queue size"


class Awaiting:
    """An `AsyncClient` with the methods of a `Client`."""

    def __init__(self, *arguments, **keywords):
        self._client, self._runner = AsyncClient(*arguments, **keywords), asyncio.Runner()

    def detect(self, *arguments, **keywords):
        return self._runner.run(self._client.detect(*arguments, **keywords))

    def detect_many(self, *arguments, **keywords):
        answers, loop = self._client.detect_many(*arguments, **keywords), self._runner.get_loop()
        try:
            while (answer := loop.run_until_complete(anext(answers, None))) is not None:
                yield answer
        finally:
            loop.run_until_complete(answers.aclose())

    def close(self):
        with self._runner:
            self._runner.run(self._client.close())


@pytest.fixture(params=[Client, Awaiting])
def connect(request, stand_in):
    with contextlib.ExitStack() as cleanup:
        yield lambda **keywords: cleanup.enter_context(contextlib.closing(request.param(stand_in.url, **keywords)))


def numbered(number):
    """A photo whose one object has this class."""
    return np.full((8, 8, 3), paint(1, number % 256), np.uint8)


def numbers(answers):
    return [each if isinstance(each, Exception) else each.class_ids.item() for each in answers]


def failing(times, code, message):
    left = itertools.count(times, -1)
    return lambda context: next(left) > 0 and context.abort(code, message)


def test_answers_keep_their_order_and_a_reused_array_its_frames(connect, stand_in):
    delays = np.random.default_rng(0)
    stand_in.before_answer = lambda context: time.sleep(delays.random() * 0.02)

    def camera():
        frame = numbered(0)
        for number in range(60):
            frame[:] = numbered(number)
            yield frame

    assert numbers(connect().detect_many(MODEL, camera())) == list(range(60))


@pytest.mark.parametrize(("in_flight", "expected"), [(None, 8), (3, 3)])
def test_that_many_requests_are_in_flight_and_an_endless_source_is_not_drained(in_flight, expected, connect, stand_in):
    together, taken = threading.Barrier(expected, timeout=PATIENCE), itertools.count()
    stand_in.before_answer = lambda context: together.wait()

    with contextlib.closing(connect().detect_many(MODEL, map(numbered, taken), in_flight=in_flight)) as answers:
        assert numbers(itertools.islice(answers, 5 * expected + 1)) == list(range(5 * expected + 1))
    together.abort()

    assert next(taken) <= 6 * expected + 1


def test_large_photos_are_fewer_in_flight(connect, monkeypatch):
    monkeypatch.setattr(window, "_MOST_BYTES", 2 * 4 * 8 * 8)
    taken = itertools.count()

    with contextlib.closing(connect().detect_many(MODEL, map(numbered, taken), in_flight=30)) as answers:
        assert numbers(itertools.islice(answers, 10)) == list(range(10))

    assert next(taken) <= 12


def test_nothing_that_was_yielded_is_kept(connect):
    with contextlib.closing(connect().detect_many(MODEL, map(numbered, itertools.count()))) as answers:
        yielded = [weakref.ref(each) for each in itertools.islice(answers, 100)]
        gc.collect()

        assert not any(each() for each in yielded[:90])


@pytest.mark.parametrize(
    "photo", [bytearray(3_000_000), np.zeros((1000, 1000, 3), np.uint8)], ids=["client's", "server's"]
)
def test_errors_do_not_hold_their_photos(photo, client, stand_in):
    stand_in.before_answer = lambda context: stand_in.received.clear() or context.abort(grpc.StatusCode.INTERNAL, "no")

    tracemalloc.start()
    try:
        errors = list(client.detect_many(MODEL, (photo.copy() for _ in range(20)), in_flight=1, return_errors=True))
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert [isinstance(each, ValueError) for each in errors] == [True] * 20
    assert held < 5 * 3_000_000


def test_a_slow_source_does_not_hold_answers_back(client, stand_in):
    taken = []

    def camera():
        while True:
            time.sleep(0.02)
            taken.append(1)
            yield numbered(0)

    next(client.detect_many(MODEL, camera(), in_flight=10_000))

    assert len(taken) < 1000


def test_errors_come_in_their_turn_and_name_the_photo(connect, tmp_path):
    client, photos = connect(), [numbered(0), b"text", tmp_path / "missing.jpg", None, numbered(4)]

    first, text, missing, none, last = numbers(client.detect_many(MODEL, photos, return_errors=True))

    assert (first, last) == (0, 4)
    assert str(text).startswith("photos[1]: not a photo")
    assert isinstance(missing, FileNotFoundError) and "missing.jpg" in str(missing)
    assert isinstance(none, TypeError) and str(none).startswith("photos[3]: ")
    answers = client.detect_many(MODEL, photos)
    assert numbers([next(answers)]) == [0]
    with pytest.raises(ValueError, match="not a photo"):
        next(answers)
    with pytest.raises(TypeError, match="expected an iterable of photos"):
        next(client.detect_many(MODEL, "photo.jpg"))
    assert list(client.detect_many(MODEL, [])) == []


def test_a_source_that_fails_first_gives_its_earlier_photos(connect):
    def clip():
        yield from map(numbered, range(5))
        raise ValueError("damaged")

    answers = connect().detect_many(MODEL, clip(), return_errors=True)

    assert numbers(itertools.islice(answers, 5)) == list(range(5))
    with pytest.raises(ValueError, match="damaged"):
        next(answers)


@pytest.mark.parametrize(
    "failure",
    [
        FULL,
        (grpc.StatusCode.UNAVAILABLE, "in ensemble 'a', Request timeout expired"),
        (grpc.StatusCode.INTERNAL, "Stub process 'a_0_0' is not healthy."),
        (grpc.StatusCode.UNAVAILABLE, "Server is stopping"),
        (grpc.StatusCode.NOT_FOUND, "Request for unknown model: 'shapes' has no available versions"),
    ],
    ids=lambda failure: failure[1],
)
def test_what_may_pass_is_tried_again(failure, connect, stand_in):
    stand_in.before_answer = failing(3, *failure)

    assert numbers([connect(deadline=float("inf")).detect(MODEL, numbered(7))]) == [7]
    assert len(stand_in.received) == 4


def test_pauses_double_with_jitter_up_to_a_second(client, stand_in, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(retries.asyncio, "sleep", lambda seconds: sleep(pauses.append(seconds) or 0))
    stand_in.before_answer = failing(10, *FULL)

    client.detect(MODEL, numbered(0))

    shares = np.array(pauses) / np.minimum(0.02 * 2 ** np.arange(10), 1)
    assert ((shares >= 0.5) & (shares <= 1)).all()
    assert len(set(shares)) == 10


def test_a_photos_own_failure_is_not_tried_again(connect, stand_in):
    stand_in.before_answer = failing(1, grpc.StatusCode.INVALID_ARGUMENT, "image: truncated")

    with pytest.raises(ValueError, match=r"^the photo: image: truncated$"):
        connect().detect(MODEL, numbered(0))
    assert len(stand_in.received) == 1


def test_the_deadline_ends_a_photo_on_a_busy_or_silent_server_and_the_run_on_a_lost_one(connect, stand_in):
    client, released = connect(deadline=0.1), threading.Event()
    wait_for(lambda: not isinstance(next(client.detect_many(MODEL, [numbered(0)], return_errors=True)), Exception))

    for behaviour, cause in ((failing(10**9, *FULL), "too busy after 0.1 s"), (lambda _: released.wait(), "no answer")):
        stand_in.before_answer = behaviour
        (error,) = client.detect_many(MODEL, [numbered(0)], return_errors=True)
        assert isinstance(error, TimeoutError)
        assert str(error).startswith("photos[0]: ") and cause in str(error)
    released.set()
    stand_in.__exit__()
    with pytest.raises(BoxsieveError, match=r"did not come back within 0\.1 s"):
        list(client.detect_many(MODEL, [numbered(0)], return_errors=True))


def test_waiting_behind_the_clients_own_requests_loses_no_photo(stand_in):
    stand_in.finds = lambda pixels: time.sleep(pixels[0, 0, 1] / 3) or find_painted(pixels)  # each waits its turn

    with Client(stand_in.url, deadline=2) as client:
        assert numbers(client.detect_many(MODEL, map(numbered, range(8)))) == list(range(8))


def test_a_lost_server_gets_one_deadline_however_many_requests_wait(stand_in, monkeypatch):
    monkeypatch.setattr(retries, "_SHORTEST_TRY_SECONDS", PATIENCE)
    with Client(stand_in.url, deadline=0.2) as client:
        client.describe(MODEL)
        stand_in.before_answer = failing(10**9, grpc.StatusCode.UNAVAILABLE, "Server is stopping")
        with ThreadPoolExecutor(30) as threads:
            errors = [threads.submit(client.detect, MODEL, numbered(0)) for _ in range(30)]

    assert all("did not come back within 0.2 s" in str(each.exception()) for each in errors)
    assert len(stand_in.received) <= 30 * 7  # the pauses between that many tries add up to 0.2 s


def test_a_photo_that_crashes_the_server_is_given_up_and_the_run_goes_on(connect, stand_in):
    crashes, refusals = itertools.count(), []

    def crash_on_the_second_photo(context):
        if stand_in.received[-1] != stand_in.received[0] and next(crashes) < 10:
            refusals.extend(["Connection refused"] * 2)
            context.abort(grpc.StatusCode.UNAVAILABLE, "Socket closed")

    stand_in.before_answer = crash_on_the_second_photo
    stand_in.before_config = lambda context: refusals and context.abort(grpc.StatusCode.UNAVAILABLE, refusals.pop())

    answers = connect().detect_many(MODEL, map(numbered, (0, 1, 0)), in_flight=1, return_errors=True)

    first, error, last = numbers(answers)
    assert (first, last, next(crashes)) == (0, 0, 3)
    assert str(error).startswith("photos[1]: the server went away 3 times")


def test_a_config_that_comes_late_is_asked_for_again(client, stand_in, monkeypatch):
    monkeypatch.setattr(session, "_FRESH_SECONDS", 0)
    client.describe(MODEL)
    monkeypatch.setattr(session, "_QUERY_SECONDS", 0.2)
    delays = iter([0.5])
    stand_in.before_config = lambda context: time.sleep(next(delays, 0))

    assert numbers([client.detect(MODEL, numbered(7))]) == [7]


def test_a_request_whose_time_runs_out_does_not_expire_in_the_server(stand_in):
    released, contexts = threading.Event(), []
    stand_in.before_answer = lambda context: contexts.append(context) or released.wait(PATIENCE)

    with Client(stand_in.url, deadline=2) as client:
        with pytest.raises(TimeoutError, match="gave no answer in time"):
            client.detect(MODEL, numbered(0))
        seen = [(each.is_active(), each.time_remaining() > 1e9) for each in contexts]
        released.set()

    assert seen == [(True, True)]


def test_closing_the_generator_drops_the_unsent_tiles(connect, stand_in):
    client, in_flight = connect(), 8
    stand_in.finds = lambda pixels: wait_for(lambda: len(stand_in.received) > 5) or []  # until tiles are on their way
    photos = [numbered(0), np.zeros((600, 600, 3), np.uint8)]

    with contextlib.closing(client.detect_many(MODEL, photos, tile=10, in_flight=in_flight)) as answers:
        next(answers)
    client.detect(MODEL, numbered(1))
    sent = len(stand_in.received)
    for _ in range(30):
        client.detect(MODEL, numbered(1))

    assert len(stand_in.received) <= sent + 30 + in_flight
    assert sent < 1000


def test_a_sent_request_is_never_cancelled(stand_in):
    released, were_active = threading.Event(), []

    def hold(context):
        released.wait(PATIENCE)
        were_active.append(context.is_active())

    async def give_up():
        async with AsyncClient(stand_in.url) as client:
            request = asyncio.create_task(client.detect(MODEL, numbered(0)))
            await asyncio.to_thread(wait_for, lambda: stand_in.received)
            request.cancel()
            await asyncio.wait([request])
            gc.collect()
            threading.Timer(0.2, released.set).start()

    stand_in.before_answer = hold
    asyncio.run(give_up())

    wait_for(lambda: were_active)
    assert were_active == [True]


def test_an_asynchronous_source_and_concurrent_calls(stand_in):
    async def camera():
        for number in range(20):
            yield numbered(number)

    async def both():
        async with AsyncClient(stand_in.url) as client:
            singly = asyncio.gather(*(client.detect(MODEL, numbered(number)) for number in range(20)))
            return [each async for each in client.detect_many(MODEL, camera())], await singly

    assert list(map(numbers, asyncio.run(both()))) == [list(range(20))] * 2


def test_threads_share_a_client(client):
    def work(first):
        own = range(first, first + 20)
        return numbers([client.detect(MODEL, numbered(first)), *client.detect_many(MODEL, map(numbered, own))])

    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(work, range(0, 160, 20)))

    assert answers == [[first, *range(first, first + 20)] for first in range(0, 160, 20)]


def test_closing_ends_other_threads_calls_and_its_own_thread(stand_in):
    stand_in.before_answer = failing(10**9, *FULL)
    with ThreadPoolExecutor(1) as threads, Client(stand_in.url) as client:
        waiting = threads.submit(client.detect, MODEL, numbered(0))
        wait_for(lambda: stand_in.received)
        client.close()

        assert "closed" in str(waiting.exception(PATIENCE))
    with pytest.raises(BoxsieveError, match="closed"):
        client.describe(MODEL)
    assert "boxsieve" not in [each.name for each in threading.enumerate()]


def test_a_forked_process_is_told_to_make_its_own_client(stand_in):
    program = f"""
import os, signal
from boxsieve.client import Client
client = Client("{stand_in.url}")
if os.fork() == 0:
    signal.alarm(20)
    client.describe("{MODEL}")
os.wait()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE)

    assert "BoxsieveError: the client was made before this process forked" in result.stderr


def test_ctrl_c_ends_detect_while_the_server_still_holds_its_requests(stand_in, tmp_path):
    released = threading.Event()
    stand_in.before_answer = lambda context: released.wait()
    Image.fromarray(numbered(0)).save(tmp_path / "a.png")
    program = os.path.join(os.path.dirname(sys.executable), "boxsieve")
    command = [program, "detect", *[tmp_path / "a.png"] * 20, "--model", MODEL, "--url", stand_in.url]

    # A test run in the background passes on that the signal is ignored.
    with subprocess.Popen(["env", "--default-signal=INT", *command], stderr=subprocess.PIPE) as process:
        try:
            wait_for(lambda: len(stand_in.received) == 8)
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == (b"", 130)
        finally:
            released.set()

    assert len(stand_in.received) == 8


def test_a_forgotten_client_leaves_no_thread(stand_in):
    Client(stand_in.url).detect(MODEL, numbered(0))

    wait_for(lambda: "boxsieve" not in [each.name for each in threading.enumerate()])


def test_comparing_the_list_of_labels_does_not_select_nothing(client):
    found = client.detect(MODEL, numbered(1))

    assert found[np.isin(found.labels, "bee")].labels == ["bee"]
    assert not found[:0][np.isin(found[:0].labels, "bee")]
    with pytest.raises(TypeError, match=r"use np\.isin"):
        found[found.labels == "bee"]


def test_labels_follow_a_new_export(client, stand_in):
    assert [client.detect(MODEL, numbered(number)).labels for number in (1, 2)] == [["bee"], ["2"]]
    stand_in.parameters["class_names"] = '["x", "y"]'

    wait_for(lambda: client.detect(MODEL, numbered(1)).labels == ["y"])
