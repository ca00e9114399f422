"""An HTTP server on this machine that answers late, and counts the requests that it has at once."""

import collections
import http.server
import random
import threading
import time
import urllib.request

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def contents(name):
    return f"the object {name}".encode()


def download(url):
    with _OPENER.open(url) as response:
        return response.read()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        store = self.server
        with store.changed:
            store.requests[self.path] += 1
            store.at_once += 1
            store.most_at_once = max(store.most_at_once, store.at_once)
            store.changed.notify_all()
            store.changed.wait_for(lambda: store.may_answer(self.path[1:]), 20)
            seconds = store.latency * store.chance.random()
        time.sleep(seconds)
        with store.changed:
            store.at_once -= 1
        status, headers, body = store.answer(self)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


class SlowStore(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, latency=0.004):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.latency, self.chance = latency, random.Random()
        self.requests = collections.Counter()
        self.at_once = self.most_at_once = 0
        self.changed = threading.Condition()
        self.may_answer = lambda name: True
        self.fails_first = False

    def answer(self, request):
        if self.fails_first and self.requests[request.path] % 2:
            return 503, {}, b""
        return self.serve(request)

    def serve(self, request):
        return 200, {}, contents(request.path[1:])

    def hold_until(self, count):
        """Answers nothing until so many requests have been there at once."""
        self.most_at_once = 0
        self.may_answer = lambda _: self.most_at_once >= count

    def handle_error(self, *_):
        """A worker that is ended drops its connections."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        with self.changed:
            self.may_answer = lambda _: True
            self.changed.notify_all()
        self.shutdown()
        self.server_close()
