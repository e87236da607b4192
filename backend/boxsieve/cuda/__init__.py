"""The CUDA engine: kernels compiled by NVRTC and launched through CuPy."""
