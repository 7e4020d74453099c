# Replicates the database to S3 or R2 each second, and restores it when the volume is empty.
# Add these to .env, and run `docker compose up -d` as before:
#   COMPOSE_FILE=compose.yaml:compose.litestream.yaml
#   LITESTREAM_ACCESS_KEY_ID=...
#   LITESTREAM_SECRET_ACCESS_KEY=...
#   REPLICA_URL=s3://BUCKET/lattice
# For R2, end the URL with ?endpoint=https://ACCOUNT.r2.cloudflarestorage.com&region=auto
# Never give two servers the same URL.

x-litestream: &litestream
  image: litestream/litestream:0.5.17 # no older: those can damage the replica or the database
  user: "10001:10001" # the server's user: no other may read the database
  environment:
    LITESTREAM_ACCESS_KEY_ID: ${LITESTREAM_ACCESS_KEY_ID:?set it in .deploy/.env}
    LITESTREAM_SECRET_ACCESS_KEY: ${LITESTREAM_SECRET_ACCESS_KEY:?set it in .deploy/.env}
  volumes:
    # With nocopy, a new volume takes its owner from Lattice's image alone.
    - { type: volume, source: data, target: /data, volume: { nocopy: true } }
  cap_drop: [ALL]
  logging:
    driver: local

services:
  # If the replica can't be read, this fails, and the server does not start on an empty database.
  restore:
    <<: *litestream
    command:
      - restore
      - -if-db-not-exists
      - -if-replica-exists
      - -integrity-check=full
      - -o=/data/threads.db
      - &replica ${REPLICA_URL:?set it in .deploy/.env}

  lattice:
    depends_on:
      restore: { condition: service_completed_successfully }

  # It waits for the server, which upgrades the original's database only while it has it alone.
  replicate:
    <<: *litestream
    command: [replicate, /data/threads.db, *replica]
    depends_on:
      lattice: { condition: service_healthy }
    restart: unless-stopped

  # So Caddy stops first, and the last writes reach the replica.
  caddy:
    depends_on:
      replicate: { condition: service_started }
