"""How Triton queues and batches the requests of the models that boxsieve writes."""

from typing import Any

MAX_BATCH_SIZE = 32
# On each GPU, or in all where there is none. With a bounded queue, Triton 2.51's batcher misses a request that arrives
# just as its only instance finishes, and sleeps for 500 ms or until the next one. An idle second instance takes it.
INSTANCES = 2
QUEUE_DELAY_MICROSECONDS = 0  # batches still form, from the requests that arrive while the instance is busy
QUEUE_SIZE = 256
QUEUE_TIMEOUT_SECONDS = 10


def scheduling(
    timeout_seconds: float = QUEUE_TIMEOUT_SECONDS, queue_size: int = QUEUE_SIZE, instances: int = INSTANCES
) -> dict[str, Any]:
    """Return those fields of a config. A request is refused if the queue is full, or if it waits too long."""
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
        "instance_group": [{"count": instances}],  # with no kind, Triton uses GPUs if it has any
    }
