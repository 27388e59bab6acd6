# `docker compose up` exports MODEL into a volume once, and serves it on 127.0.0.1.
# The profiles are gpu, bench, replicas and monitoring: see docs/deployment.md.

name: convserve

x-locked-down: &locked-down
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *locked-down
  build: { context: ., target: cpu, args: [BASE_IMAGE] }
  command: [serve, /models]
  environment:
    CONVSERVE_PRECISION: ${PRECISION:-fp32}
  volumes: ["models:/models:ro"]
  depends_on:
    export: { condition: service_completed_successfully }
  restart: unless-stopped
  stop_grace_period: 40s # Longer than the server's drain delay plus its drain timeout.

services:
  export:
    <<: *locked-down
    build: { context: ., target: export, args: [BASE_IMAGE, PIP_EXTRA_INDEX_URL] }
    entrypoint: [sh, -c]
    command:
      - test -f "/models/$$MODEL/1/manifest.json" || exec convserve export "$$MODEL" --out "/models/$$MODEL/1"
    environment:
      MODEL: ${MODEL:-resnet50}
    volumes: ["models:/models"]
    tmpfs: [/tmp]

  server:
    <<: *server
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8080:8080"]

  gpu:
    <<: *server
    profiles: [gpu]
    build: { context: ., target: cuda, args: [BASE_IMAGE, CUDA_BASE_IMAGE] }
    ports: ["127.0.0.1:50052:50051", "127.0.0.1:8081:8080"]
    tmpfs: [/tmp] # For CUDA's caches.
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  bench:
    <<: *locked-down
    profiles: [bench]
    build: { context: ., target: cpu, args: [BASE_IMAGE] }
    command:
      - bench
      - --target=server:50051
      - --model=${MODEL:-resnet50}
      - --concurrency=1,4,16
      - --html=/reports/report.html
    # Root can write the report whoever owns the folder on the host.
    user: "0"
    cap_add: [DAC_OVERRIDE]
    volumes: ["./reports:/reports"]
    healthcheck: { disable: true }
    depends_on:
      server: { condition: service_healthy }

  replica:
    <<: *server
    profiles: [replicas]
    # The delay gives the proxy time to notice that a replica is stopping.
    command: [serve, /models, --drain-delay=3]
    deploy: { replicas: 3 }

  proxy:
    <<: *locked-down
    profiles: [replicas]
    image: haproxy:2.8
    volumes: ["./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    ports: ["127.0.0.1:50053:50051", "127.0.0.1:8082:8080"]
    depends_on: [replica]
    restart: unless-stopped

  prometheus:
    <<: *locked-down
    profiles: [monitoring]
    image: prom/prometheus:v2.53.4
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    <<: *locked-down
    profiles: [monitoring]
    image: grafana/grafana:11.6.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # Anonymous users can view but not edit.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/convserve.json
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    tmpfs: [/tmp]
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  models:
  metrics:
  grafana:
