# Lattice behind Caddy, at https://DOMAIN. Put these in a file named .env in this folder:
#   DOMAIN=lattice.example.com    its DNS points here, and ports 80 and 443 are reachable
#   ADMIN_TOKEN=...               for instance from `openssl rand -hex 32`
#   LATTICE_JOIN_TOKEN=...        locked mode; without it, only private addresses are served
# Then run `docker compose up -d` here. compose.litestream.yaml adds replication.

name: lattice

services:
  lattice:
    build: ..
    image: lattice
    pull_policy: build
    environment:
      ADMIN_TOKEN: ${ADMIN_TOKEN:?set it in .deploy/.env}
      TRUST_PROXY: "1" # safe only while this service publishes no port
      # Passed on when they are set:
      LATTICE_JOIN_TOKEN:
      LATTICE_ALLOWED_NETWORKS:
      LATTICE_REGISTER_LIMIT:
      LATTICE_RATE_LIMIT:
      LATTICE_LEASE_SECONDS:
      LATTICE_MAX_CONNECTIONS:
      LATTICE_BACKUP_KEEP:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_HEADERS:
      OTEL_SERVICE_NAME:
    volumes:
      - data:/data
    cap_drop: [ALL]
    restart: unless-stopped
    logging: &rotated
      driver: local

  caddy:
    image: caddy:2.11-alpine
    environment:
      DOMAIN: ${DOMAIN:?set it in .deploy/.env}
      LATTICE_UPSTREAM: lattice:3000
    ports: ["80:80", "443:443", "443:443/udp"]
    volumes:
      - ../Caddyfile:/etc/caddy/Caddyfile:ro
      - certificates:/data
    depends_on:
      lattice: { condition: service_healthy }
    restart: unless-stopped
    logging: *rotated

volumes:
  data:
    name: lattice-data # the same volume as in the Dockerfile's `docker run`
  certificates:
