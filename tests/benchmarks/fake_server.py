"""A server with just enough of OpenAI's API for the benchmark, which records what it is sent."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, requests, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = requests
        self.usage_errors = {"prompt_tokens": 0, "completion_tokens": 0}
        self.metrics = lambda: "tercet_compilations_total 7\n"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        models = json.dumps({"data": [{"id": f"model-{self.server.server_port}"}]})
        self._reply({"/health": "", "/v1/models": models, "/metrics": self.server.metrics()}[self.path])

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        prompt = request.get("prompt") or request["messages"]
        usage = {"prompt_tokens": len(prompt), "completion_tokens": request["max_tokens"]}
        usage = {name: count + self.server.usage_errors[name] for name, count in usage.items()}
        self._reply(json.dumps({"choices": [], "usage": usage}))

    def _reply(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def fake_server(requests):
    with FakeServer(requests) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    FakeServer([], int(sys.argv[sys.argv.index("--port") + 1])).serve_forever()
