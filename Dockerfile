# docker build -t lattice .
# docker run -p 3000:3000 -v lattice-data:/data lattice
#
# The original Lattice's volumes belong to root. Hand one over, once, with:
# docker run --rm -u 0 -v lattice-data:/data lattice chown -R 10001:10001 /data

# Alpine 3.24's SQLite has the fix for the WAL-reset bug, which matters beside Litestream.
FROM python:3.13-alpine3.24

COPY lattice.py /usr/local/bin/lattice
RUN chmod 755 /usr/local/bin/lattice && mkdir -m 700 /data && chown 10001:10001 /data

ENV HOST=0.0.0.0 PORT=3000 DB_PATH=/data/threads.db
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 3000

# Unlike wget and urllib, http.client ignores proxy variables.
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["python3", "-Ic", "\
import http.client, os; \
server = http.client.HTTPConnection('127.0.0.1', int(os.getenv('PORT') or 3000), timeout=4); \
server.request('GET', '/health'); \
raise SystemExit(server.getresponse().status != 200)"]

CMD ["lattice", "serve"]
