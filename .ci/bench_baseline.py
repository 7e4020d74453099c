"""The yardstick for throughput: the standard library's threaded server, doing nothing.

It speaks HTTP/1.1 with Nagle off and a long backlog, logs nothing, and sends a constant JSON reply
in one write. The usual two writes, head and body, would make it slower and easier to beat.
"""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPLY = (
    b'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 11\r\n%b\r\n{"count":0}'
)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.wfile.write(REPLY % (b"Connection: close\r\n" * self.close_connection))


class Server(ThreadingHTTPServer):
    request_queue_size = 4096


if __name__ == "__main__":
    with Server(("127.0.0.1", 0), Handler) as server:
        print(
            f"listening on http://127.0.0.1:{server.server_port} as the baseline", file=sys.stderr
        )
        server.serve_forever()
