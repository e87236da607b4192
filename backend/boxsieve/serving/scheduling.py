"""How Triton queues and batches the requests of the models that boxsieve writes."""

from typing import Any

MAX_BATCH_SIZE = 32
INSTANCES = 1  # on each GPU, or in all where there is none
QUEUE_DELAY_MICROSECONDS = 0  # batches still form, from the requests that arrive while the instance is busy
QUEUE_SIZE = 256
QUEUE_TIMEOUT_SECONDS = 10


def scheduling(timeout_seconds: float = QUEUE_TIMEOUT_SECONDS, queue_size: int = QUEUE_SIZE) -> dict[str, Any]:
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
        "instance_group": [{"count": INSTANCES}],  # with no kind, Triton uses GPUs if it has any
    }
