from boxsieve.launcher.server import DEFAULT_CUDA_POOL_MB, LOOPBACK, Server, exit_in_order

__all__ = ["DEFAULT_CUDA_POOL_MB", "LOOPBACK", "Server", "exit_in_order"]
