# The server, Prometheus and Grafana. Settings go in .env: see .env.example and docs/deploy.md.
name: longreach

x-common: &common
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local} # which rotates

x-server: &server
  <<: *common
  build: {context: ., dockerfile: deploy/Dockerfile, target: cpu}
  command: [serve]
  init: true
  stop_grace_period: 45s # open requests get 30, and the disk cache 10
  environment:
    LONGREACH_MODEL: ${LONGREACH_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    LONGREACH_CACHE_DIR: ${LONGREACH_CACHE_DIR-/data/kv}
    # Each of these is passed on only if it is set.
    HF_TOKEN:
    LONGREACH_ADAPTER:
    LONGREACH_ALLOWED_ORIGINS:
    LONGREACH_API_KEY:
    LONGREACH_CACHE_SIZE:
    LONGREACH_CHAT_TEMPLATE:
    LONGREACH_CHAT_TEMPLATE_DATE:
    LONGREACH_CHAT_TEMPLATE_KWARGS:
    LONGREACH_CONTEXT_PARALLEL:
    LONGREACH_DEVICE:
    LONGREACH_DTYPE:
    LONGREACH_HOST_CACHE:
    LONGREACH_KEEP_ALIVE:
    LONGREACH_KERNELS:
    LONGREACH_KV_DTYPE:
    LONGREACH_KV_MEMORY:
    LONGREACH_MAX_CONTEXT:
    LONGREACH_MAX_QUEUE:
    LONGREACH_QUANTIZE:
    LONGREACH_ROPE:
    LONGREACH_ROPE_BASE:
    LONGREACH_ROPE_FACTOR:
    LONGREACH_SERVED_MODEL_NAME:
    LONGREACH_SPECULATION:
    LONGREACH_STEP_TIME:
    LONGREACH_TENSOR_PARALLEL:
    LONGREACH_THREADS:
    LONGREACH_TRUNCATION:
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - >-
        import http.client, sys; link = http.client.HTTPConnection('127.0.0.1', 8000, timeout=4);
        link.request('GET', '/health'); sys.exit(link.getresponse().status != 200)
    interval: 10s
    timeout: 5s
    start_period: 1h # the first start downloads the model; the first success ends this

services:
  server:
    <<: *server
    ports: ["127.0.0.1:${LONGREACH_PORT:-8000}:8000"]
    volumes: [models:/data/models, kernels:/data/kernels, kv:/data/kv]

  prometheus:
    <<: *common
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes: [./deploy/prometheus:/etc/prometheus:ro, prometheus:/prometheus]

  grafana:
    <<: *common
    image: grafana/grafana:12.1.1
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    environment:
      # There are no accounts, and so no passwords: whoever reaches the port may look, and no more.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/longreach.json
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro

  replica:
    <<: *server
    profiles: [replicas]
    depends_on: {server: {condition: service_healthy}} # which has then downloaded and compiled for both
    volumes: [models:/data/models, kernels:/data/kernels, replica-kv:/data/kv]

  router:
    <<: *common
    profiles: [replicas]
    build: {context: ., dockerfile: deploy/Dockerfile, target: router}
    init: true
    depends_on: {replica: {condition: service_healthy}}
    ports: ["127.0.0.1:${ROUTER_PORT:-8080}:8080"]
    command:
      - --host=0.0.0.0
      - --port=8080
      - --worker-urls
      - http://server:8000
      - http://replica:8000
      - --policy=cache_aware
      - --balance-abs-threshold=8 # a queue of long prompts soon costs more than a miss
      - --health-check-interval-secs=5
      - --cb-failure-threshold=2 # fewer than a request's five tries, so that it reaches a live replica
      - --cb-timeout-duration-secs=5
      - --request-timeout-secs=7200
      - --history-backend=none
      - --log-level=warn

volumes:
  models:
  kernels:
  kv:
  replica-kv:
  prometheus:
