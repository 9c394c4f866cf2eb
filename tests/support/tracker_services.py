"""Servers on loopback that answer as MLflow and Weights & Biases do, for their real clients."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Service(BaseHTTPRequestHandler):
    """With `server.status`, every answer is that one."""

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        data = gzip.decompress(data) if self.headers.get("Content-Encoding") == "gzip" else data
        if self.server.status:
            self.server.refused.set()
        status, answer = (self.server.status, None) if self.server.status else self.answer(json.loads(data or "{}"))
        body = b"Not now" if answer is None else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.do_POST()

    def log_message(self, *_):
        pass


class MLflowService(Service):
    def answer(self, request):
        self.server.taken.append(request)
        info = {"run_id": "a" * 32, "experiment_id": "1", "lifecycle_stage": "active"}
        return 200, {"experiment": info, "run": {"info": info}, "run_info": info}


class WandBService(Service):
    def answer(self, request):
        query, given = request.get("query", ""), request.get("variables") or {}
        if "createRunFiles" in query:
            return 200, {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}}
        if "upsertBucket" not in query:
            self.server.taken.append(request | {"path": self.path})
            return 200, {"data": {"viewer": {"id": "1", "entity": "me", "username": "me"}, "model": {"bucket": None}}}
        if given.get("name") in self.server.deleted:
            text = f"run {given['name']} was previously created and deleted; try a new run id"
            return 409, {"errors": [{"message": text}]}
        project = {"id": "1", "name": given.get("project"), "entity": {"id": "1", "name": "me"}}
        bucket = {"id": "1", "name": given.get("name"), "displayName": "run", "project": project}
        return 200, {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}


@contextmanager
def serving(service):
    with ThreadingHTTPServer(("127.0.0.1", 0), service) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.status, server.refused, server.taken, server.deleted = None, threading.Event(), [], set()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
