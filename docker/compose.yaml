# Set the variables that have `:?` in the environment or in a file .env here. See docs/cluster.md.
name: feedmill

x-client: &client
  PREFECT_API_URL: http://server:4200/api
  PREFECT_API_AUTH_STRING: ${FEEDMILL_AUTH:?set it to user:password}
  # Without a value here, these come from your environment if it has them.
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:
  AWS_CONFIG_FILE:
  FEEDMILL_ONE_WRITER:
  HF_ENDPOINT:
  HF_HUB_OFFLINE:
  HF_TOKEN:

x-feedmill: &feedmill
  image: feedmill
  pull_policy: never
  init: true
  restart: unless-stopped
  environment: *client
  volumes: ["${FEEDMILL_DATA:?set it to the folder that holds plan.yaml}:/data"]

services:
  postgres:
    image: postgres:15.14-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to letters and digits}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, prefect]
      interval: 5s
      retries: 12

  server:
    <<: *feedmill
    # Only this service builds the image: several that build one tag at once collide.
    build: {context: .., dockerfile: docker/Dockerfile}
    pull_policy: build
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@postgres:5432/prefect
      PREFECT_SERVER_API_AUTH_STRING: ${FEEDMILL_AUTH}
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
    volumes: []
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      start_period: 120s

  # Registers the plan's deployments, and ends. Run it again after a change to a schedule.
  deploy:
    <<: *feedmill
    restart: "no"
    command:
      - sh
      - -ec
      - |
        cd "$$(mktemp -d)"
        feedmill deployments /data/plan.yaml > prefect.yaml
        prefect work-pool create feedmill --type process --overwrite
        prefect --no-prompt deploy --all
    depends_on:
      server: {condition: service_healthy}

  worker:
    <<: *feedmill
    command: [prefect, worker, start, --pool, feedmill, --limit, "5", --with-healthcheck]
    environment:
      <<: *client
      PREFECT_WORKER_WEBSERVER_HOST: 127.0.0.1
      PREFECT_WORKER_WEBSERVER_PORT: "8080"
    depends_on:
      deploy: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]
      interval: 30s
      start_period: 60s

  # Dask has no authentication, so none of its ports is published.
  scheduler:
    <<: *feedmill
    profiles: [dask]
    command: [dask, scheduler, --host, 0.0.0.0, --port, "8786", --dashboard-address, "127.0.0.1:8787", --no-dashboard]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8787/health')"]
      interval: 10s
      start_period: 60s

  dask-worker:
    <<: *feedmill
    profiles: [dask]
    command: [dask, worker, "tcp://scheduler:8786", --nthreads, "1", --dashboard-address, "127.0.0.1:8790"]
    deploy: {replicas: 2}
    depends_on:
      scheduler: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8790/health')"]
      interval: 30s
      start_period: 60s

  minio:
    image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
    profiles: [minio]
    restart: unless-stopped
    # Without both keys, MinIO would use its well-known default ones.
    entrypoint: [sh, -ec, ': "$${MINIO_ROOT_USER:?}" "$${MINIO_ROOT_PASSWORD:?}"; exec minio server /objects']
    environment:
      MINIO_ROOT_USER: ${AWS_ACCESS_KEY_ID:-}
      MINIO_ROOT_PASSWORD: ${AWS_SECRET_ACCESS_KEY:-}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: [objects:/objects]
    ports: ["127.0.0.1:9000:9000"]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 10s

volumes:
  postgres:
  objects:
