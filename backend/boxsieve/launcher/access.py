"""What Triton's clients may do, and from where. Triton has no authentication."""

import ipaddress
import re
import secrets
from collections.abc import Sequence

from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.installation import Installation, version_of

_FIRST_SAFE_VERSION = (2, 59, 1)  # 25.07, which mended CVE-2025-23310, 23311, 23319, 23320 and 23334
_RESTRICTING_OPTIONS = ("--http-restricted-api", "--grpc-restricted-protocol")
_KEY = "closed-by-boxsieve-serve"  # a refused client is told this header's name


def closing_arguments(triton_arguments: Sequence[str], client_shared_memory: bool) -> list[str]:
    """Close the APIs that change the server, behind a key that nobody is given.

    Those that `triton_arguments` restrict keep the user's key, since Triton takes only one for each.
    """
    apis = ["logging", "trace"] if client_shared_memory else ["shared-memory", "logging", "trace"]
    arguments = []
    for option in _RESTRICTING_OPTIONS:
        restricted = ",".join(value.partition(":")[0] for value in values_of(option, triton_arguments)).split(",")
        if closed := ",".join(api for api in apis if api not in restricted):
            arguments.append(f"{option}={closed}:{_KEY}={secrets.token_hex()}")
    return arguments


def check_is_safe_to_expose(installation: Installation, host: str, triton_arguments: Sequence[str]) -> None:
    """Keep a Triton with known flaws on loopback."""
    addresses = [host, *values_of(r"--\w+-address", triton_arguments)]
    if any(map(is_on, values_of("--allow-(?:sagemaker|vertex-ai)", triton_arguments))):
        addresses.append("0.0.0.0")  # these endpoints take no address
    exposed = [address for address in addresses if not _is_loopback(address)]
    if exposed and (version := version_of(installation)) < _FIRST_SAFE_VERSION:
        raise BoxsieveError(
            f"Triton {'.'.join(map(str, version)) or 'of an unknown version'} may not listen on {exposed[0]}: those "
            "before 2.59.1 (25.07) have public flaws that let a client run code in them. Use a newer one, as the "
            "Dockerfile does, or pass --trusted-network if you trust everyone who can reach that address"
        )


def values_of(option: str, triton_arguments: Sequence[str]) -> list[str]:
    """Return each value that is given for the options that match a pattern. Triton takes the last one."""
    return re.findall(rf"(?:^|\0){option}[=\0]([^\0]*)", "\0".join(triton_arguments))


def is_on(value: str) -> bool:
    return value.lower() in ("true", "on", "1")


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("ipv6:").strip("[]")).is_loopback
    except ValueError:
        return address == "localhost"
