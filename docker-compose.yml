# `docker compose up --wait triton` exports a detector, builds its plans and serves it on the GPU.
# `docker compose run --rm perf-analyzer` measures it. See docs/deployment.md.
name: boxsieve

x-shared: &shared
  environment:
    DETECTOR: ${DETECTOR:-detr}
    # A plan loads only in the TensorRT that built it, so each Triton version gets a repository of its own.
    REPOSITORY: &repository /models/${DETECTOR:-detr}-${TRITON_VERSION:-26.08}
  volumes: [models:/models, cache:/cache]

x-exporter: &exporter
  <<: *shared
  build: {context: ., target: exporter}

x-server: &server
  <<: *shared
  build:
    context: .
    target: server
    args: {TRITON_VERSION: "${TRITON_VERSION:-26.08}"}
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  export:
    <<: *exporter
    command:
      - sh
      - -c
      - test -e "$$REPOSITORY" || boxsieve export "$$DETECTOR" --out "$$REPOSITORY" --target tensorrt --no-build

  plans:
    <<: *server
    command: [sh, -c, '"$$REPOSITORY/build_plans.sh"']
    depends_on:
      export: {condition: service_completed_successfully}

  triton:
    <<: *server
    command: [boxsieve, serve, *repository, --host, 0.0.0.0, --cuda-pool-mb, "${CUDA_POOL_MB:-auto}"]
    depends_on:
      plans: {condition: service_completed_successfully}
    ports: # Triton has no authentication
      - ${PUBLISH_ON:-127.0.0.1}:8000:8000
      - ${PUBLISH_ON:-127.0.0.1}:8001:8001
      - ${PUBLISH_ON:-127.0.0.1}:8002:8002
    shm_size: 2gb # tensors reach Python models through shared memory
    ulimits: {memlock: -1}
    init: true
    restart: unless-stopped
    stop_grace_period: 90s

  perf-input:
    <<: *exporter
    profiles: [perf]
    command: [python, /usr/local/bin/perf_input.py, /cache/photos.json]

  perf-analyzer:
    image: nvcr.io/nvidia/tritonserver:${TRITON_VERSION:-26.08}-py3-sdk
    profiles: [perf]
    volumes: ["cache:/cache:ro"]
    command:
      - perf_analyzer
      - -m
      - ${DETECTOR:-detr}
      - -i
      - grpc
      - -u
      - triton:8001
      - --input-data=/cache/photos.json
      - --concurrency-range=${CONCURRENCY:-1:17:4} # every queue of an export holds at least 17 requests
      - --percentile=99
    depends_on:
      perf-input: {condition: service_completed_successfully}
      triton: {condition: service_healthy}

volumes:
  models:
  cache:
