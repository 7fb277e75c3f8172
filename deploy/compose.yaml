# A fleet on one Docker host. docs/reference/production.md says what to change beyond that.
#
#   export POSTGRES_PASSWORD=$(openssl rand -hex 16) ANTHROPIC_API_KEY=...
#   docker compose -f deploy/compose.yaml up --build --scale worker=4
#   export REDEA_STORE=postgresql://redea:$POSTGRES_PASSWORD@127.0.0.1:5433/redea
name: redea

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: redea
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password of letters and digits}
    ports: ["127.0.0.1:5433:5432"]
    volumes: [journal:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, redea]
      interval: 2s
      retries: 30

  temporal:
    image: temporalio/temporal
    restart: unless-stopped
    command: [server, start-dev, --ip, 0.0.0.0, --db-filename, /home/temporal/temporal.db]
    ports: ["127.0.0.1:8233:8233"]
    volumes: [temporal:/home/temporal]
    healthcheck:
      test: [CMD, temporal, operator, cluster, health]
      interval: 2s
      retries: 30

  worker:
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [worker, --slots, "4", --set, sandbox.memory=2GB]
    init: true
    restart: unless-stopped
    stop_grace_period: 30s # longer than run.grace, so that sessions are handed over
    environment:
      REDEA_STORE: postgresql://redea:${POSTGRES_PASSWORD}@postgres/redea
      TEMPORAL_ADDRESS: temporal:7233
      REDEA_MODEL:
      ANTHROPIC_API_KEY:
      OPENAI_API_KEY:
      GEMINI_API_KEY:
      OPENROUTER_API_KEY:
    depends_on:
      postgres: {condition: service_healthy}
      temporal: {condition: service_healthy}

volumes:
  journal:
  temporal:
