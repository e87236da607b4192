"""`boxsieve serve`: run Triton in the foreground."""

import argparse
import shlex
import signal
from pathlib import Path

from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.server import LOOPBACK, Server, exit_in_order


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "repositories", nargs="*", type=Path, metavar="DIR", help="model repositories (default: the operator models)"
    )
    parser.add_argument(
        "--model",
        dest="models",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="load only these models, and the steps of those that are ensembles (default: all)",
    )
    parser.add_argument(
        "--watch",
        action="store_true",
        help="follow export, attach and rollback: load each new current revision beside the old one, and then switch",
    )
    parser.add_argument(
        "--host", default=LOOPBACK, help="address to listen on; Triton has no authentication (default: %(default)s)"
    )
    for service, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        parser.add_argument(
            f"--{service}-port", type=int, default=port, metavar="PORT", help="0 for a free one (default: %(default)s)"
        )
    parser.add_argument(
        "--cuda-pool-mb",
        type=_megabytes_or_auto,
        metavar="MB",
        help="memory on each GPU for the tensors between ensemble steps (default: auto, to fit their queues)",
    )
    parser.add_argument(
        "--client-shared-memory",
        action="store_true",
        help="let clients pass tensors in shared memory; any client can then read and write the regions in /dev/shm",
    )
    parser.add_argument(
        "--trusted-network",
        action="store_true",
        help="let a Triton older than 25.07, such as the embedded one, listen beyond loopback despite its public flaws",
    )
    parser.add_argument(
        "--triton-args",
        type=shlex.split,
        default=[],
        metavar="ARGS",
        help="more options for tritonserver, as in --triton-args='--log-verbose=1'",
    )


def _megabytes_or_auto(text: str) -> int | None:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number or auto, got {text!r}")
    return None if text == "auto" else int(text)


def run(arguments: argparse.Namespace) -> int:
    for request_to_stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(request_to_stop, lambda *_: exit_in_order(0))
    with Server(
        arguments.repositories,
        models=arguments.models,
        watch=arguments.watch,
        host=arguments.host,
        http_port=arguments.http_port,
        grpc_port=arguments.grpc_port,
        metrics_port=arguments.metrics_port,
        cuda_pool_mb=arguments.cuda_pool_mb,
        client_shared_memory=arguments.client_shared_memory,
        trusted_network=arguments.trusted_network,
        show_log=True,
        triton_arguments=arguments.triton_args,
    ) as server:
        print(f"ready: gRPC {server.grpc_url}, HTTP {server.http_url}, metrics {server.metrics_url}", flush=True)
        status = server.wait()
    if status:
        raise BoxsieveError(f"Triton exited with status {status}; its log is above")
    return 0
