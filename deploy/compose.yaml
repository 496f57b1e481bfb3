# A fleet on one host. Put POSTGRES_PASSWORD, RAY_AUTH_TOKEN and IREEFLEET_ADMIN_TOKEN in deploy/.env,
# each from `openssl rand -hex 32`. Then: docker compose -f deploy/compose.yaml [--profile gpu] up -d
# The two nodes divide the host's cores. With no GPU node, add CPU_SLOTS=100% to that file.
name: ireefleet

x-fleet: &fleet
  image: ireefleet:cpu
  build: { context: .., dockerfile: deploy/Dockerfile, target: cpu }
  init: true
  restart: unless-stopped
  shm_size: 512m
  networks: [ray]
  environment:
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?}

x-node: &node
  <<: *fleet
  environment:
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?}
    # The nodes share it, so that a benchmark on one has the host to itself.
    IREEFLEET_LOCKS: /var/lib/ireefleet-locks

services:
  database:
    image: postgres:15
    restart: unless-stopped
    networks: [store]  # Which the nodes are not on: they run users' code.
    environment:
      POSTGRES_USER: ireefleet
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, ireefleet]
      interval: 2s
      retries: 30

  head:
    <<: *fleet
    command: [ireefleet, node, --head]

  server:
    <<: *fleet
    # Its port is published on the host's loopback only. Other machines need a proxy that ends TLS.
    command: [ireefleet, serve, --host, 0.0.0.0, --behind-tls-proxy, --ray, head]
    networks: [ray, store]
    ports: ["127.0.0.1:8340:8340"]
    stop_grace_period: 40s
    depends_on:
      database: { condition: service_healthy }
    environment:
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?}
      IREEFLEET_ADMIN_TOKEN: ${IREEFLEET_ADMIN_TOKEN:?}
      IREEFLEET_DB: postgresql://ireefleet:${POSTGRES_PASSWORD:?}@database/ireefleet
    volumes: ["server:/var/lib/ireefleet"]

  cpu:
    <<: *node
    command: [ireefleet, node, --join, head, --name, cpu-1, --slots, "${CPU_SLOTS:-75%}"]
    volumes: ["cpu:/var/lib/ireefleet", "locks:/var/lib/ireefleet-locks"]

  gpu:
    <<: *node
    profiles: [gpu]
    image: ireefleet:gpu
    build: { context: .., dockerfile: deploy/Dockerfile, target: gpu }
    command: [ireefleet, node, --join, head, --name, gpu-1, --label, pool=gpu, --slots, "${GPU_SLOTS:-25%}"]
    volumes: ["gpu:/var/lib/ireefleet", "locks:/var/lib/ireefleet-locks"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

networks: { ray: {}, store: {} }
volumes: { database: {}, server: {}, cpu: {}, gpu: {}, locks: {} }
