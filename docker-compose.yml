# A swarm of four on the embedded model, whose node-0 logs the link to its dashboard. See docs/deploy.md.
#
#   docker compose up
#   DGRPO_ATTACK=text docker compose up                       # node-3 attacks, and is evicted
#   DGRPO_ATTACK=text DGRPO_DEFENSE=none docker compose up    # it poisons the others
#   docker compose down --volumes                             # delete the swarm, to try other values

x-container: &container
  build:
    context: .
    dockerfile: deploy/Dockerfile.cpu
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

x-node: &node
  <<: *container
  entrypoint: [python, /opt/dgrpo/compose.py, join, /swarm, --listen=/ip4/0.0.0.0/tcp/4001, --threads=1]
  environment: &environment
    DGRPO_DASHBOARD: 127.0.0.1:8470
    DGRPO_LOG_FORMAT:
  depends_on:
    setup: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, python, /opt/dgrpo/healthcheck.py]
    interval: 10s
    timeout: 10s
    start_period: 3m
  restart: on-failure:5
  # A node leaves at the end of the round, and node-0 then measures that round.
  stop_grace_period: 5m

# Nodes announce their names, since a container's address changes. All hold the same weights, so one evaluates.
services:
  setup:
    <<: *container
    entrypoint: [python, /opt/dgrpo/compose.py, setup, /swarm]
    environment:
      DGRPO_ATTACK: ${DGRPO_ATTACK:-}
      DGRPO_DEFENSE: ${DGRPO_DEFENSE:-}
      DGRPO_LOG_FORMAT:
    volumes: ["swarm:/swarm"]
    network_mode: none
    healthcheck: {disable: true}

  node-0:
    <<: *node
    entrypoint: [python, /opt/dgrpo/compose.py, found, /swarm, --listen=/ip4/0.0.0.0/tcp/4001, --threads=1]
    command: [--announce=/dns4/node-0/tcp/4001, --evaluate-every=10]
    environment:
      <<: *environment
      DGRPO_DASHBOARD: 0.0.0.0:8470
      DGRPO_PORT: ${DGRPO_PORT:-8470}
    volumes: ["node-0:/data", "swarm:/swarm"]
    # The dashboard has no TLS, so only this machine may reach it.
    ports: ["127.0.0.1:${DGRPO_PORT:-8470}:8470"]

  node-1:
    <<: *node
    command: [--announce=/dns4/node-1/tcp/4001, --no-evaluate]
    volumes: ["node-1:/data", "swarm:/swarm:ro"]

  node-2:
    <<: *node
    command: [--announce=/dns4/node-2/tcp/4001, --no-evaluate]
    volumes: ["node-2:/data", "swarm:/swarm:ro"]

  node-3:
    <<: *node
    command: [--announce=/dns4/node-3/tcp/4001, --no-evaluate]
    environment:
      <<: *environment
      DGRPO_ATTACK: ${DGRPO_ATTACK:-}
    volumes: ["node-3:/data", "swarm:/swarm:ro"]

volumes:
  swarm:
  node-0:
  node-1:
  node-2:
  node-3:
