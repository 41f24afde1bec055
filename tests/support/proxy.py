"""An HTTP proxy in front of the tests' own S3 server. It counts what is read, and can misbehave."""

import random
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = (500, 503, "cut before", "cut after", "stall")
STALL_SECONDS = 3


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.choose_fault(self.command, self.path)
        self.server.faults[fault] += 1
        self.close_connection = fault is not None
        if fault == "stall":
            time.sleep(STALL_SECONDS)
        elif fault in (403, 500, 503):
            code = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}[fault]
            content = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
            self.reply(fault, [("Content-Length", len(content)), ("Connection", "close")], content)
        elif fault != "cut before":
            with closing(HTTPConnection("127.0.0.1", self.server.upstream)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                content = response.read()
            headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
            self.server.bytes_read[self.path] += len(content)
            if content or fault is None:
                sent = content[: len(content) // 2] if fault else content
                self.reply(response.status, ({"Content-Length": len(content)} | headers).items(), sent)

    def reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), Relay)
        self.upstream, self.faults, self.bytes_read = s3.port, Counter(), Counter()
        self.environment = s3.environment | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}"}

    def choose_fault(self, method, path):
        return None

    def misbehave(self, share, seed):
        draw = random.Random(seed)
        self.choose_fault = lambda method, path: draw.choice(FAULTS) if draw.random() < share else None

    def read_under(self, url):
        return sum(size for path, size in self.bytes_read.items() if path.startswith(url.removeprefix("s3:/")))

    def handle_error(self, request, client_address):
        """Clients hang up on a stall."""


@contextmanager
def proxy_for(s3):
    with Proxy(s3) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
