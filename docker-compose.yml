# The server, Prometheus and Grafana. Settings go in .env: see .env.example and docs/deploy.md.
name: longreach

x-common: &common
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local, options: {max-size: 50m, max-file: "5"}}
  ulimits: {nofile: 65536} # each connection takes one, and two in the router

x-server: &server
  <<: *common
  build: {context: ., dockerfile: deploy/Dockerfile}
  command: [serve]
  init: true
  stop_grace_period: 50s # the server stops within 45: open requests get 30, and the disk cache 10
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
    LONGREACH_DTYPE:
    LONGREACH_HOST_CACHE:
    LONGREACH_KEEP_ALIVE:
    LONGREACH_KERNELS:
    LONGREACH_KV_DTYPE:
    LONGREACH_KV_MEMORY:
    LONGREACH_LOG_FORMAT:
    LONGREACH_LOG_LEVEL:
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
    retries: 2 # /health itself waits for 25 s without progress
    start_period: 1h # the first start downloads the model; the first success ends this

services:
  server:
    <<: *server
    extends: {file: "docker-compose.${HARDWARE:-cpu}.yml", service: server}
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
    extends: {file: "docker-compose.${HARDWARE:-cpu}.yml", service: replica}
    profiles: [replicas]
    depends_on: {server: {condition: service_healthy}} # which has then downloaded and compiled for both
    volumes: [models:/data/models, kernels:/data/kernels, replica-kv:/data/kv]

  router:
    <<: *common
    profiles: [replicas]
    build: {context: ., dockerfile: deploy/Dockerfile, target: router}
    init: true
    stop_grace_period: 35s # open requests get 30
    depends_on: {replica: {condition: service_healthy}}
    ports: ["127.0.0.1:${ROUTER_PORT:-8080}:8080"]
    volumes: [./deploy/haproxy:/etc/haproxy:ro]

volumes:
  models:
  kernels:
  kv:
  replica-kv:
  prometheus:
