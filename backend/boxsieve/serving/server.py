from boxsieve.launcher.cuda_pool import DEFAULT_CUDA_POOL_MB
from boxsieve.launcher.server import LOOPBACK, Server, exit_in_order

__all__ = ["DEFAULT_CUDA_POOL_MB", "LOOPBACK", "Server", "exit_in_order"]
