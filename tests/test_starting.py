"""A second command finds what the first has found out, and imports only what it needs."""

import json
import subprocess
import sys

import pytest

import meshwright as mw
import tiny
from commands import assert_same_log, log_of
from meshwright_layers import Pretrained
from meshwright_layers.transforms.swapping.torch import probes

SMALL = {"data__seq_len": 96, "data__batch_size": 4, "precision__name": "32-true"}
# Runs the command, and lists the large libraries that it has imported at any time.
LISTING = """
import sys
imported = set()
sys.addaudithook(lambda event, arguments: event == "import" and imported.add(arguments[0]))
from meshwright.cli import main
main(standalone_mode=False)
large = {"torch.nn": "torch", "jax.numpy": "jax", "transformers.utils": "transformers"}
print(*sorted(large[name] for name in imported & large.keys()), sep=",", file=sys.stderr)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def base(tmp_path):
    return tiny.save(tmp_path / "base", "llama")


@pytest.fixture
def probed(monkeypatch):
    """An entry for each time that a model is probed."""
    calls, probe = [], probes._probe
    monkeypatch.setattr(probes, "_probe", lambda *args, **kwargs: calls.append(1) or probe(*args, **kwargs))
    return calls


def in_a_new_process(*arguments):
    """Its output, and the libraries."""
    command = [sys.executable, "-c", LISTING, *map(str, arguments), "--set=data.seq_len=48"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr.splitlines()[-1]


def test_data_needs_no_framework_for_a_known_model(command, base, files):
    first = command("data", "--model", base, "--data", files[0], data__seq_len=48).stdout
    assert in_a_new_process("data", "--model", base, "--data", files[0]) == (first, "")
    of_a_new_file, libraries = in_a_new_process("data", "--model", base, "--data", files[1])
    assert libraries == "transformers"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MESHWRIGHT_CACHE", str(base.with_name("empty")))
        assert of_a_new_file == command("data", "--model", base, "--data", files[1], data__seq_len=48).stdout


def test_a_model_whose_files_change_is_opened_again(command, base, files):
    flags = "data", "--model", base, "--data", files[0], "--json"
    before = command(*flags, **SMALL)
    assert command(*flags, **SMALL) == before
    tiny.tokenizer(tiny.TEMPLATE.replace("<start>", "<start>ab")).save_pretrained(base)
    assert command(*flags, **SMALL) != before
    assert max(max(row["segment_ids"]) for row in command(*flags, **SMALL)) > 1
    tiny.save(base, "bloom")  # It cannot be packed.
    assert max(max(row["segment_ids"]) for row in command(*flags, **SMALL)) == 1


def test_probes_run_once_unless_their_results_are_damaged(command, base, files, tmp_path, cache, probed):
    def train(out):
        probed.clear()
        command("train", "--model", base, "--data", files[0], "--out", tmp_path / out, train__steps=2, **SMALL)
        return bool(probed)

    assert [train("first"), train("second")] == [True, False]
    assert_same_log(log_of(tmp_path / "second"), log_of(tmp_path / "first"))
    for number, damage in enumerate(('{"runs": ', json.dumps({"runs": 3}))):
        for file in cache.rglob("facts.json"):
            file.write_text(damage)
        assert train(f"damaged-{number}")

    probed.clear()
    Pretrained(mw.Plan(model={"name": base})).load()  # A program may have patched the model's code.
    assert probed


def test_a_jax_run_imports_no_torch_and_keeps_its_programs(base, files, tmp_path, cache):
    def train(out):
        flags = "--model", base, "--data", files[0], "--out", tmp_path / out, "--framework=jax", "--set=train.steps=2"
        _, libraries = in_a_new_process("train", *flags)
        assert libraries == "jax,transformers"
        return {file.name for file in cache.rglob("jit__add_micro_batch*")}

    assert train("first") == train("second") != set()
    assert_same_log(log_of(tmp_path / "second"), log_of(tmp_path / "first"))
