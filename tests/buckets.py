"""An S3 server on 127.0.0.1 behind a proxy that injects faults, and made-up credentials so that no client seeks any.

The server is moto's, unless TEST_S3_PORT names the port of another on 127.0.0.1. That one must take those
credentials, and anonymous requests too.
"""

import contextlib
import functools
import http.client
import logging
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY_ID, SECRET, TOKEN = "made-up-key-id", "made-up-secret-0123456789", "made-up-session-token-0123456789"
_CLOUDS = ("AWS_", "GOOGLE_", "AZURE_")


@functools.cache
def server_port():
    if port := os.environ.get("TEST_S3_PORT"):
        return int(port)
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def refusal(status, code):
    """A fault. Like S3, its reply repeats the credentials."""
    return status, f"<Error><Code>{code}</Code><Token-0>{TOKEN}</Token-0><Key>{KEY_ID}</Key></Error>".encode()


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` returns None, a `refusal`, or one of these words.

    cut: hang up. lose: pass the request on, and then hang up. hang: never answer. page: list two keys at a time.
    heedless: leave out the request's conditions.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.fault = lambda method, path: None
        self.seen = []
        self.closing = threading.Event()
        self.one_at_a_time = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that was killed has hung up."""

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        size = int(self.headers.get("Content-Length", 0))
        body, proxy, path, headers = self.rfile.read(size), self.server, self.path, dict(self.headers)
        fault = proxy.fault(self.command, path) if len(body) == size else "cut"
        if fault == "hang":
            proxy.closing.wait()
        if fault in ("cut", "hang"):
            self.close_connection = True
            return
        if isinstance(fault, tuple):
            self.reply(fault[0], [], fault[1])
            return
        if fault == "page" and "list-type" in path:
            path += "&max-keys=2"
        conditions = [name for name in headers if name.lower().startswith("if-")]
        for name in conditions if fault == "heedless" else ():
            del headers[name]
        if fault in ("page", "heedless") and "TEST_S3_PORT" in os.environ:  # The signature no longer fits.
            headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
        # moto checks a condition and writes in two steps.
        with proxy.one_at_a_time if conditions else contextlib.nullcontext():
            status, reply_headers, data = request(self.command, path, body, headers)
        proxy.seen.append((self.command, path, len(body) + len(data)))
        if fault == "lose":
            self.close_connection = True
        else:
            self.reply(status, reply_headers, data)

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def request(method, path, body=b"", headers=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server_port(), timeout=60)) as connection:
        # moto refuses an anonymous read, and checks no signature.
        usual = {} if "TEST_S3_PORT" in os.environ else {"Authorization": "made-up"}
        connection.request(method, path, body, headers or usual | {"Content-Type": "application/octet-stream"})
        reply = connection.getresponse()
        return reply.status, reply.getheaders(), reply.read()


class Cloud:
    """A new bucket, and the variables that lead to it through a proxy of its own."""

    def __init__(self):
        self.name = f"runs-{os.urandom(4).hex()}"
        self.url = f"s3://{self.name}/team/one"
        assert request("PUT", f"/{self.name}")[0] == 200
        self.proxy = Proxy()
        self.endpoint = f"http://127.0.0.1:{self.proxy.server_port}"
        self.variables = dict.fromkeys(name for name in os.environ if name.startswith(_CLOUDS)) | {
            "CKPT_DIR": self.url,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def objects(self):
        listing = request("GET", f"/{self.name}?list-type=2&prefix=team/one/")[2].decode()
        return sorted(re.findall(r"<Key>team/one/(.*?)</Key>", listing))

    def do(self, method, key, body=b""):
        return request(method, f"/{self.name}/team/one/{key}", body)[2]

    def traffic(self, method, word=""):
        """The bytes that went either way in such requests."""
        return sum(size for each, path, size in self.proxy.seen if each == method and word in path)


@contextlib.contextmanager
def cloud_for(monkeypatch):
    """This process has the variables too."""
    cloud = Cloud()
    for name, value in cloud.variables.items():
        monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, value)
    try:
        yield cloud
    finally:
        cloud.proxy.close()
