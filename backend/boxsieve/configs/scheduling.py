"""How Triton queues and batches the requests of the models that boxsieve writes."""

from typing import Any, Literal

MAX_BATCH_SIZE = 32
# On each GPU, or in all where there is none. With a bounded queue, Triton's batcher waits for an idle instance. One
# that finishes wakes the batcher just before it counts as idle, so the batcher may look too early, and sleep for 500 ms
# or until the next request. No setting avoids that, but a second instance is either idle or will wake it again.
INSTANCES = 2
QUEUE_DELAY_MICROSECONDS = 0  # batches still form, from the requests that arrive while the instances are busy
QUEUE_SIZE = 256
NETWORK_QUEUE_SIZE = 64  # each waiting request holds a whole canvas, or feature maps
QUEUE_TIMEOUT_SECONDS = 10


def scheduling(
    timeout_seconds: float = QUEUE_TIMEOUT_SECONDS,
    queue_size: int = QUEUE_SIZE,
    instances: int = INSTANCES,
    *,
    kind: Literal["KIND_CPU", "KIND_GPU"] | None = None,
) -> dict[str, Any]:
    """Return a config's `dynamic_batching` and `instance_group`.

    Every model but an ensemble takes them whole, as in `config | scheduling(kind="KIND_CPU")`: an operator, a step
    or a fused model. With fewer `instances` it stalls. Without a `kind`, Triton uses GPUs if it has any. A request
    is refused if the queue is full, or if it waits too long.
    """
    return {
        "dynamic_batching": {
            "max_queue_delay_microseconds": QUEUE_DELAY_MICROSECONDS,
            "default_queue_policy": {
                "max_queue_size": queue_size,
                "timeout_action": "REJECT",
                "default_timeout_microseconds": round(timeout_seconds * 1e6),
                "allow_timeout_override": True,  # a request can only shorten it
            },
        },
        "instance_group": [{"count": instances} | ({"kind": kind} if kind else {})],
    }
