from boxsieve.configs.scheduling import (
    INSTANCES,
    MAX_BATCH_SIZE,
    QUEUE_DELAY_MICROSECONDS,
    QUEUE_SIZE,
    QUEUE_TIMEOUT_SECONDS,
    scheduling,
)

__all__ = [
    "INSTANCES",
    "MAX_BATCH_SIZE",
    "QUEUE_DELAY_MICROSECONDS",
    "QUEUE_SIZE",
    "QUEUE_TIMEOUT_SECONDS",
    "scheduling",
]
