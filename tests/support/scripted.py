"""An HTTP server on loopback that says what a test tells it to, as other vendors' servers and proxies might."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.received.append((self.requestline, json.loads(content or "null")))
        status, headers, pieces = self.server.answer
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        for piece in pieces:
            piece.wait(30) if isinstance(piece, threading.Event) else self.wfile.write(piece)

    do_CONNECT = do_POST

    def log_message(self, *args):
        pass


class Scripted(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.received = f"http://127.0.0.1:{self.server_port}", []
        self.reply({}, 500)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()

    def reply(self, body, status=200, headers=()):
        self.answer = status, {"content-type": "application/json", **dict(headers)}, [json.dumps(body).encode()]

    def stream(self, *pieces):
        """Each is bytes to send, or an event to wait for."""
        self.answer = 200, {"content-type": "text/event-stream"}, pieces
