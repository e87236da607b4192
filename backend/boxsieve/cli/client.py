"""A released import path."""

from boxsieve.client.model_client import Client, Detection

__all__ = ["Client", "Detection"]
