# A cell with prefill and decode apart: `docker compose up`. docs/deployment.md lists the variables.
name: tercet

x-role: &role
  init: true
  restart: unless-stopped
  # Past the 30 s that open requests get, and the time to exit after them.
  stop_grace_period: 45s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # The hub's client locks each file as it downloads it, so every service may fill the cache at once.
  volumes: ["models:/models", "keys:/keys"]

# A variable with no value here is passed on only if it is set.
x-model: &model
  TERCET_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  TERCET_REVISION:
  TERCET_CELL_KEY:
  # Without that variable, the first role to start makes up a key here.
  TERCET_CELL_KEY_FILE: /keys/cell-key
  HF_TOKEN:
  HF_HUB_OFFLINE:

x-probe: &probe
  interval: 10s
  timeout: 15s
  retries: 3
  # For a first download and the compilation. It ends at the first success.
  start_period: 30m

x-worker: &worker
  <<: *role
  build: {context: ., target: worker}
  # The compilation cache holds code that workers run, and KV blocks reveal prompts, so no other role mounts them.
  volumes: ["models:/models", "keys:/keys", "compiled:/compiled", "kv:/kv"]
  environment: &worker-environment
    <<: *model
    TERCET_COMPILATION_CACHE_DIR: /compiled
    TERCET_SPECULATIVE: ngram
    # A worker's own default follows the host's memory, which here is shared.
    TERCET_KV_CACHE_TOKENS: ${TERCET_KV_CACHE_TOKENS:-16K}
    # With TERCET_KV_OFFLOADING_DIR=/kv, all workers keep KV blocks in that volume.
    TERCET_KV_OFFLOADING_DIR:
    TERCET_KV_OFFLOADING_DISK_SIZE:
    TERCET_KV_OFFLOADING_SIZE:
    TERCET_MAX_MODEL_LEN:
    TERCET_MAX_NUM_SEQS:
    TERCET_MAX_NUM_BATCHED_TOKENS:
    TERCET_DTYPE:
    TERCET_CPU_THREADS:
  healthcheck:
    <<: *probe
    test: [CMD, tercet, health, --address=127.0.0.1:50061]
  depends_on: [drafter]

x-gpu-worker: &gpu-worker
  <<: *worker
  build: {context: ., target: gpu-worker}
  shm_size: 1gb # For NCCL, if an override gives it several GPUs.
  environment:
    <<: *worker-environment
    TERCET_KV_CACHE_TOKENS:
    TERCET_GPU_MEMORY_UTILIZATION:
    TERCET_QUANTIZATION:
    TERCET_KV_CACHE_DTYPE:

# `docker compose --profile monitoring up` adds these.
x-monitoring: &monitoring
  profiles: [monitoring]
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  scheduler: &scheduler
    <<: *role
    build: {context: ., target: scheduler}
    # Each name stands for every container of its service, so --scale needs no change here.
    command: [--worker-addresses, "prefill:50061", "decode:50061", --drafter-addresses, "drafter:50071"]
    environment:
      <<: *model
      TERCET_API_KEY:
      TERCET_SERVED_MODEL_NAME:
      TERCET_CHAT_TEMPLATE:
      # It cannot see that its workers share its cores. Raise this for workers on accelerators.
      TERCET_API_SERVER_COUNT: ${TERCET_API_SERVER_COUNT:-1}
    # Only this host may call, since there is no key until TERCET_API_KEY is set, and no TLS.
    ports:
      - 127.0.0.1:${TERCET_PORT:-8000}:8000
      - 127.0.0.1:${TERCET_GRPC_PORT:-50051}:50051
    healthcheck:
      <<: *probe
      test: [CMD, tercet, health, --address=127.0.0.1:50051]
    # Roles start in any order. This has the scheduler stop first, while its workers can still finish requests.
    depends_on: [prefill, decode]

  prefill:
    <<: *worker
    command: [--role=prefill]

  decode:
    <<: *worker
    command: [--role=decode]

  drafter:
    <<: *role
    build: {context: ., target: drafter}
    environment: *model
    healthcheck:
      <<: *probe
      test: [CMD, tercet, health, --address=127.0.0.1:50071]

  # A cell on GPUs, in place of the one above: `docker compose --profile gpu up gpu-scheduler`.
  gpu-scheduler:
    <<: *scheduler
    profiles: [gpu]
    command: [--worker-addresses, "gpu-worker:50061", --drafter-addresses, "drafter:50071"]
    networks: {default: {aliases: [scheduler]}}
    depends_on: [gpu-worker]

  # Compose does not scale a service whose container has a name. Its copies would all get the same GPU.
  gpu-worker:
    <<: *gpu-worker
    profiles: [gpu]
    container_name: ${COMPOSE_PROJECT_NAME}-gpu-worker
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${WORKER_GPU:-0}"], capabilities: [gpu]}]

  # Name it too, to have a second GPU compute the prompts.
  gpu-prefill:
    <<: *gpu-worker
    profiles: [gpu]
    container_name: ${COMPOSE_PROJECT_NAME}-gpu-prefill
    command: [--role=prefill]
    networks: {default: {aliases: [gpu-worker]}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${PREFILL_GPU:-1}"], capabilities: [gpu]}]

  prometheus:
    <<: *monitoring
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    configs: [{source: api-key, target: /etc/prometheus/api-key}]

  grafana:
    <<: *monitoring
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    environment:
      # Anyone on this host may look, and there is no account to sign in to.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      # It would otherwise call its makers.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./deploy/monitoring/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/monitoring/grafana/dashboards:/var/lib/grafana/dashboards:ro
    depends_on: [prometheus]

configs:
  # For Prometheus, which sends one key. A cell that has none ignores it.
  api-key:
    content: ${PROMETHEUS_API_KEY:-${TERCET_API_KEY:-unused}}

volumes:
  models:
  keys:
  compiled:
  kv:
  metrics:
