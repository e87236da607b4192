"""Send mixed tensors and photos to operator models, an ensemble and fused models. Check every answer, and memory.

A tenth of the requests are malformed. It exports small detectors and starts its own Triton on loopback. It needs the
`test` extra, and exits with 1 if anything is wrong.
"""

import argparse
import collections
import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from boxsieve.launcher.installation import OPERATOR_MODELS
from boxsieve.launcher.server import Server
from tests.serving import traffic
from tests.serving.live import Client, memory_in_use, processes
from tests.serving.photo_traffic import PHOTO_MODELS, PhotoTraffic
from tests.serving.traffic import Request

IN_FLIGHT = 32
MALFORMED_SHARE = 0.1
SAMPLES = 10
ALLOWED_GROWTH = 0.02  # over the second half; in the first, caches and pools fill


def mixed_requests(
    sources: Mapping[str, Any], count: int, rng: np.random.Generator
) -> Iterator[tuple[Request, list[str] | None]]:
    """Yield requests, and with a malformed one the names that its refusal may give."""
    models = list(sources)
    model = models[0]
    for _ in range(count):
        if rng.random() < 0.2:  # runs of requests to one model, so that batches form
            model = models[rng.integers(len(models))]
        if rng.random() < MALFORMED_SHARE:
            yield sources[model].malformed_request(model, rng)
        else:
            yield sources[model].random_request(model, rng), None


def fault_of(source: Any, request: Request, names: list[str] | None, answer: Any) -> str | None:
    error = answer.exception()
    if names is not None:
        refused = (
            error and error.status() == "StatusCode.INVALID_ARGUMENT" and any(name in str(error) for name in names)
        )
        return None if refused else f"expected a refusal that names one of {names}, got {error or 'an answer'}"
    if error:
        return str(error)
    outputs, expected = answer.result(), source.expected_answer(request)
    wrong = [name for name, array in expected.items() if not np.array_equal(outputs[name], array)]
    return f"wrong {', '.join(wrong)}" if wrong else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["operators", "detectors"], help="default: both")
    arguments = parser.parse_args()
    count = arguments.requests
    if count < SAMPLES:
        parser.error(f"--requests: expected at least {SAMPLES}")
    pending: collections.deque[tuple[Request, list[str] | None, Any]] = collections.deque()
    memory, malformed, with_photos, faults = [], 0, 0, 0

    with contextlib.ExitStack() as stack:
        with contextlib.redirect_stdout(sys.stderr):  # what export reports
            photos = PhotoTraffic(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        groups = {"operators": dict.fromkeys(traffic.MODELS, traffic), "detectors": dict.fromkeys(PHOTO_MODELS, photos)}
        sources = groups.get(arguments.only) or groups["operators"] | groups["detectors"]
        server = stack.enter_context(Server([OPERATOR_MODELS, *photos.repositories], models=list(sources)))
        client = stack.enter_context(Client(server.grpc_url))
        started, requests = time.monotonic(), mixed_requests(sources, count, np.random.default_rng(arguments.seed))
        for sent, (request, names) in enumerate(tqdm(requests, total=count, disable=None), 1):
            pending.append((request, names, client.send(*request)))
            malformed += names is not None
            with_photos += "image" in request.tensors
            while len(pending) > (IN_FLIGHT if sent < count else 0):
                oldest = pending.popleft()
                if fault := fault_of(sources[oldest[0].model], *oldest):
                    faults += 1
                    tqdm.write(f"{oldest[0].model}: {fault}")
            if sent * SAMPLES // count > len(memory):
                memory.append(memory_in_use(server))
        seconds, process_count = time.monotonic() - started, len(processes(server.pid))

    growth = memory[-1] / memory[SAMPLES // 2 - 1] - 1
    kinds = f"{with_photos:,} with photos, {malformed:,} malformed"
    print(f"{count:,} requests in {seconds:.0f} s, {kinds}, {faults:,} answered wrongly")
    print(f"memory of {process_count} processes in MB after each tenth:", *(round(size / 1e6) for size in memory))
    print(f"growth over the second half: {growth:.2%} (allowed: {ALLOWED_GROWTH:.0%})")
    return int(faults > 0 or growth > ALLOWED_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
