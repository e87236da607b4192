"""Asking a server for detections, and showing them."""

from boxsieve.client.async_client import AsyncClient
from boxsieve.client.connection import Tls
from boxsieve.client.description import Description
from boxsieve.client.detections import Detections
from boxsieve.client.drawing import Classification, Detection
from boxsieve.client.sync_client import Client
from boxsieve.core.errors import BoxsieveError

__all__ = ["AsyncClient", "BoxsieveError", "Classification", "Client", "Description", "Detection", "Detections", "Tls"]
