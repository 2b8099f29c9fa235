"""A login server on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers["content-length"] or 0)).decode()
        fields = json.loads(text) if text.startswith("{") else dict(parse_qsl(text))
        self.server.received.append((self.path, fields | {"bearer": self.headers["authorization"]}))
        pending = self.server.responses[self.path]
        response = pending.pop(0) if pending[1:] else pending[0]
        status, body = response if isinstance(response, tuple) else (200, response)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_GET = do_POST

    def log_message(self, *args):
        pass


@contextmanager
def run_login_server(responses):
    """Serve `responses`: for each path, a list of bodies or (status, body). The last repeats."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.responses, server.received = responses, []
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
