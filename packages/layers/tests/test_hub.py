"""Fetching, from a server on loopback that answers as the Hugging Face Hub does."""

import hashlib
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, snapshot_download

import meshwright as mw
import tiny
from meshwright_layers import Pretrained

COMMITS = {"main": "a" * 40, "v2": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").strip("/").split("/")
        self.server.paths.append(self.path)
        if self.server.status:
            return self.answer(self.server.status, {})
        if len(parts) < 4 or parts[1] not in ("open", "gated", "mirrored"):
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        _, repo, verb, revision, *file_parts = parts
        commit = COMMITS.get(revision, revision)
        if commit not in COMMITS.values():
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        root = self.server.root / commit
        file = "/".join(file_parts)
        files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        # A mirror that has no list of a whole commit, and does not say what it has not found.
        if repo == "mirrored" and ("recursive=true" in self.path or (file and file not in files)):
            return self.answer(404, {})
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
        if file not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}, files[file])

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for commit, depth in zip(COMMITS.values(), (1, 2), strict=True):
        tiny.save(tmp_path / commit, "llama", num_hidden_layers=depth)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root = tmp_path
    server.paths = []  # Of the requests so far.
    server.status = None  # If set, the answer to every request.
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
    assert pretrained.commit == COMMITS["v2"]
    assert pretrained.tokenizer.eos_token == "</s>"
    assert pretrained.cannot_pack() is None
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


@pytest.mark.parametrize("partly_cached", [False, True])
def test_a_mirror_that_lists_no_files_gives_the_same_model(hub, tmp_path, partly_cached):
    if partly_cached:
        hf_hub_download("org/mirrored", "config.json", revision="v2", cache_dir=tmp_path / "cache")
    mirrored = hub.open("org/mirrored", revision="v2")
    original = hub.open("org/open", revision="v2")
    assert mirrored.commit == original.commit
    assert original.tokenizer.chat_template is not None
    assert mirrored.tokenizer.chat_template == original.tokenizer.chat_template
    weight = original.load().lm_head.weight
    assert torch.equal(mirrored.load().lm_head.weight, weight)
    hub.paths.clear()
    assert torch.equal(hub.open("org/mirrored", revision="v2", offline=True).load().lm_head.weight, weight)
    assert hub.paths == []
    mirrored.save(tmp_path / "adapter")
    assert len(hub.open(tmp_path / "adapter", cache_dir=tmp_path / "empty").load().model.layers) == 2


def test_the_cache_serves_when_the_hub_is_gone(hub):
    weight = hub.open("org/open").load().lm_head.weight
    hub.shutdown()
    hub.server_close()
    assert torch.equal(hub.open("org/open").load().lm_head.weight, weight)
    with pytest.raises(mw.UsageError, match="the Hub cannot be reached"):
        hub.open("org/gated")


@pytest.mark.parametrize("status", [429, 503])
def test_the_cache_serves_when_the_hub_is_busy(hub, status):
    weight = hub.open("org/open").load().lm_head.weight
    hub.status = status
    assert torch.equal(hub.open("org/open").load().lm_head.weight, weight)
    with pytest.raises(mw.UsageError, match=f"not in the cache, and the Hub cannot be reached .*{status}"):
        hub.open("org/gated")


@pytest.mark.parametrize("cause", ["model.offline", "HF_HUB_OFFLINE", "429"])
def test_what_another_program_has_cached_serves_without_the_files_that_are_not_needed(
    hub, tmp_path, monkeypatch, caplog, cause
):
    optional = ["original/tokenizer.model", "tokenizer/vocab.json", "tokenizer.model.v3", "merges.txt"]
    for name in optional:
        file = tmp_path / COMMITS["main"] / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(str(file))
    folder = Path(snapshot_download("org/open", cache_dir=tmp_path / "cache", ignore_patterns=optional))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", cause == "HF_HUB_OFFLINE")
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    hub.status = 429
    caplog.clear()
    pretrained = hub.open("org/open", offline=cause == "model.offline")
    assert len(pretrained.load().model.layers) == 1
    assert pretrained.tokenizer.eos_token == "</s>"
    assert ("Hub" in caplog.text) == (cause == "429")
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(mw.UsageError, match="in the cache"):
        hub.open("org/open", offline=cause == "model.offline")


def test_files_in_other_folders_are_not_fetched(hub, tmp_path):
    for name in ("original/tokenizer.model", "additional_chat_templates/tool_use.jinja"):
        file = tmp_path / COMMITS["main"] / name
        file.parent.mkdir()
        file.write_text(name)
    hub.open("org/open")
    assert not any("original" in path for path in hub.paths)
    assert any("tool_use" in path for path in hub.paths)


def test_a_token_opens_a_gated_model_and_is_never_written_down(hub):
    with pytest.raises(mw.UsageError, match=r"is gated.*HF_TOKEN"):
        hub.open("org/gated")
    pretrained = hub.open("org/gated", token="hf_secret")
    assert len(pretrained.load().model.layers) == 1
    assert "hf_secret" not in f"{pretrained.plan!r}{pretrained.plan.to_dict()}"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("org/nothing", {}, "Check the name"),
        ("org/open", {"revision": "v3"}, "no revision 'v3'"),
        ("org/open", {"offline": True}, "offline mode is on"),
        ("org/open", {"revision": "c" * 40}, "no revision 'c+'"),
        ("org/mirrored", {"trust_remote_code": True}, "does not list the files"),
        ("not a name", {}, "neither a folder nor a Hub name"),
        ("./nowhere", {}, "folder .*nowhere does not exist"),
    ],
)
def test_what_cannot_be_fetched_is_explained(hub, name, options, message):
    with pytest.raises(mw.UsageError, match=message):
        hub.open(name, **options)


@pytest.mark.parametrize("repository", ["org/open", "org/mirrored"])
def test_a_subfolder_holds_the_model_and_its_adapter_remembers_it(hub, tmp_path, repository):
    tiny.save(tmp_path / COMMITS["v2"] / "sizes" / "deep", "llama", num_hidden_layers=3)
    pretrained = hub.open(repository, revision="v2", subfolder="sizes/deep/")
    assert len(pretrained.load().model.layers) == 3
    assert all("sizes/deep" in unquote(path) for path in hub.paths if "/resolve/" in path)
    assert pretrained.identity() != hub.open(repository, revision="v2").identity()
    pretrained.save(tmp_path / "adapter")
    assert len(hub.open(tmp_path / "adapter", offline=True).load().model.layers) == 3
    assert len(hub.open(tmp_path / COMMITS["v2"], subfolder="sizes/deep").load().model.layers) == 3
    with pytest.raises(mw.UsageError, match=r"Check model\.subfolder"):
        hub.open(repository, revision="v2", subfolder="sizes/wide")
    with pytest.raises(mw.UsageError, match="stays inside"):
        hub.open(repository, subfolder="../other")
