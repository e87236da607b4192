# Two images. `server` is NVIDIA's Triton with boxsieve. `exporter` holds torch, and writes model repositories.
ARG TRITON_VERSION=26.08

FROM python:3.12-slim AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source


FROM python:3.12-slim AS exporter
# Export only traces a network, so torch's CPU build will do.
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch torchvision
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(ls /wheel/*.whl)[export]" scikit-image
COPY deploy/perf_input.py deploy/export_once.sh /usr/local/bin/
RUN useradd --uid 1000 --user-group triton-server && install --directory --owner=1000 --group=1000 /models /cache
ENV HOME=/cache BOXSIEVE_CACHE_DIR=/cache/boxsieve
USER 1000:1000


FROM nvcr.io/nvidia/tritonserver:${TRITON_VERSION}-py3 AS server
# Triton's Python backend is built for NumPy 1, which in turn holds CuPy at version 13. The `onnx` extra brings
# the OpenCV that photos need.
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 -m pip install --no-cache-dir --break-system-packages "$(ls /wheel/*.whl)[cuda13,onnx]" "numpy<2"
# Fused models and `boxsieve build` call TensorRT from Python. The `tensorrt` extra would bring a second TensorRT, which
# refuses the plans of this image's trtexec. So take only the bindings: they load the image's own library.
RUN version=$(python3 -c "import ctypes, ctypes.util; library = ctypes.CDLL(ctypes.util.find_library('nvinfer')); \
print(library.getInferLibMajorVersion(), library.getInferLibMinorVersion(), '*', sep='.')") \
    && python3 -m pip install --no-cache-dir --break-system-packages --no-deps \
        "tensorrt-cu13==$version" "tensorrt-cu13-bindings==$version"
RUN install --directory --owner=1000 --group=1000 /models /cache
# Compiled kernels go to /cache. They depend on the CPU and the GPU, so the image cannot hold them.
ENV HOME=/cache BOXSIEVE_CACHE_DIR=/cache/boxsieve
# NVIDIA's image has this user, as triton-server.
USER 1000:1000
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
    CMD ["curl", "--fail", "--silent", "http://127.0.0.1:8000/v2/health/ready"]
# These are the container's own interfaces. Who can reach them depends on how the ports are published.
CMD ["boxsieve", "serve", "--host", "0.0.0.0"]
