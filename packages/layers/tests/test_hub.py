"""Fetching, from a server on loopback that answers as the Hugging Face Hub does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants

import meshwright as mw
import tiny
from meshwright_layers import Pretrained

COMMITS = {"main": "a" * 40, "v2": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").strip("/").split("/")
        self.server.paths.append(self.path)
        if len(parts) < 4 or parts[1] not in ("open", "gated"):
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        _, repo, verb, revision, *file = parts
        commit = COMMITS.get(revision, revision)
        if commit not in COMMITS.values():
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = {path.name: path.read_bytes() for path in (self.server.root / commit).iterdir()}
        if verb == "revision":
            info = {"id": f"org/{repo}", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, {}, json.dumps(info).encode())
        if verb == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
                for name, body in files.items()
            ]
            return self.answer(200, {}, json.dumps(tree).encode())
        if repo == "gated" and self.headers["Authorization"] != "Bearer hf_secret":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if file[0] not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        return self.answer(
            200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file[0]]).hexdigest()}, files[file[0]]
        )

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for commit, depth in zip(COMMITS.values(), (1, 2), strict=True):
        tiny.save(tmp_path / commit, "llama", num_hidden_layers=depth)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.paths = tmp_path, []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    server.open = lambda name, **options: Pretrained(
        mw.Plan(lora={}, model={"name": name, "cache_dir": tmp_path / "cache", **options})
    )
    yield server
    server.shutdown()
    server.server_close()


def test_weights_come_last_and_then_serve_offline(hub):
    pretrained = hub.open("org/open", revision="v2")
    assert (pretrained.commit, pretrained.tokenizer.eos_token, pretrained.cannot_pack()) == (
        COMMITS["v2"],
        "</s>",
        None,
    )
    assert not any("safetensors" in path for path in hub.paths)
    with pytest.raises(mw.UsageError, match="offline mode is on"):
        hub.open("org/open", revision="v2", offline=True).load()
    weight = pretrained.load().lm_head.weight
    hub.paths.clear()
    assert torch.equal(hub.open("org/open", revision="v2", offline=True).load().lm_head.weight, weight)
    assert hub.paths == []


def test_an_adapter_names_the_commit_that_it_was_trained_on(hub, tmp_path):
    pretrained = hub.open("org/open", revision="v2")
    pretrained.load()
    pretrained.save(tmp_path / "adapter")
    assert len(hub.open(tmp_path / "adapter").load().model.layers) == 2


def test_a_token_opens_a_gated_model_and_is_never_written_down(hub):
    with pytest.raises(mw.UsageError, match=r"is gated.*HF_TOKEN"):
        hub.open("org/gated")
    pretrained = hub.open("org/gated", token="hf_secret")
    assert len(pretrained.load().model.layers) == 1
    assert "hf_secret" not in f"{pretrained.plan!r}{pretrained.plan.to_dict()}"


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("org/nothing", {}, "Check the name"),
        ("org/open", {"revision": "v3"}, "no revision 'v3'"),
        ("org/open", {"offline": True}, "offline mode is on"),
        ("not a name", {}, "neither a folder nor a Hub name"),
        ("./nowhere", {}, "folder .*nowhere does not exist"),
    ],
)
def test_what_cannot_be_fetched_is_explained(hub, name, options, words):
    with pytest.raises(mw.UsageError, match=words):
        hub.open(name, **options)
