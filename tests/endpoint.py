"""A scripted chat endpoint on loopback."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ADVICE = {"bottleneck": "it does too much", "evidence": ["a figure"], "move": "do_less", "advice": "Do it once."}


def completion(text, finish="stop"):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": text}}
    return 200, json.dumps({"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}})


def code(text):
    return completion(f"Here it is.\n\n```cpp\n{text}\n```")


class Endpoint(ThreadingHTTPServer):
    """Answers each role from its own list of (status, body), or of functions that give one. The last repeats."""

    def __init__(self, coder, judge):
        super().__init__(("127.0.0.1", 0), Handler)
        self.scripts, self.prompts = {"Coder": list(coder), "Judge": list(judge)}, {"Coder": [], "Judge": []}
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request["messages"][0]["content"]
        role = "Judge" if prompt.startswith("You are the Judge") else "Coder"
        self.server.requests.append((request, self.headers["Authorization"]))
        self.server.prompts[role].append(prompt)
        script = self.server.scripts[role]
        answer = script.pop(0) if len(script) > 1 else script[0]
        status, body = answer() if callable(answer) else answer
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "text/html" if body.startswith("<") else "application/json")
            self.send_header("Retry-After-Ms", "10")
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def endpoint(coder, judge=None):
    with Endpoint(coder, judge or [completion(json.dumps(ADVICE))]) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
