"""Damaged files, and manifests that were made to do harm."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner

import meshwright as mw
from meshwright.cli import main
from meshwright_checkpoint import DamageError, Store, manifest


def state(n):
    return {"a": np.full((2, 3), n, np.float32), "b": np.full(5, n, np.int8), "n": n}


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "steps", random=False)
    for step in (1, 2):
        store.save(step, state(step), {"loss": 1 / step})
    return store


def files(tmp_path, step=2):
    return sorted((tmp_path / f"steps/step-{step}").iterdir())


def assert_refused(store, file):
    target = state(0)
    with pytest.raises(DamageError, match=file.name):
        store.restore(target, step=2)
    assert repr(target) == repr(state(0))


def write_byte(handle, position, value):
    handle.seek(position)
    handle.write(bytes([value]))


def test_every_single_bit_is_covered(store, tmp_path):
    for file in files(tmp_path):
        original = file.read_bytes()
        with file.open("r+b", buffering=0) as handle:
            for at in range(len(original)):
                for bit in range(8):
                    write_byte(handle, at, original[at] ^ (1 << bit))
                    assert_refused(store, file)
                write_byte(handle, at, original[at])
    assert store.restore(state(0)) == 2


def test_every_truncation_and_any_growth_is_refused(store, tmp_path):
    for file in files(tmp_path):
        original = file.read_bytes()
        for size in (*range(len(original)), len(original) + 1):
            file.write_bytes((original + b"\n")[:size])
            assert_refused(store, file)
        file.write_bytes(original)


def test_a_flip_in_any_block_of_a_large_tensor_is_found(tmp_path):
    Store(tmp_path).save(2, {"x": np.zeros(20 * 2**20 + 5, np.uint8)})
    (file,) = tmp_path.glob("step-2/*.safetensors")
    with file.open("r+b", buffering=0) as handle:
        for at in range(file.stat().st_size - 1, 0, -(2**20)):
            handle.seek(at)
            (original,) = handle.read(1)
            write_byte(handle, at, original ^ 4)
            for check in (lambda: Store(tmp_path).restore({}), Store(tmp_path).open(2).verify):
                with pytest.raises(DamageError, match=file.name):
                    check()
            write_byte(handle, at, original)


def flip(file):
    data = bytearray(file.read_bytes())
    data[-4] ^= 1
    file.write_bytes(data)


def run(*arguments):
    return CliRunner().invoke(main, ["checkpoint", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize("file_index", [0, 1], ids=["manifest", "data"])
@pytest.mark.parametrize("harm", [flip, lambda file: file.write_bytes(b""), lambda file: file.unlink()])
def test_a_damaged_step_is_reported_and_skipped_and_if_all_are_the_run_stops(
    store, tmp_path, warnings, harm, file_index
):
    assert run("verify", store.folder).exit_code == 0
    file = files(tmp_path)[file_index]
    harm(file)
    target = state(0)
    assert store.restore(target) == 1
    assert repr(target) == repr(state(1))
    assert f"Step 2 is damaged, and was skipped: {file}" in warnings()
    verdict = run("verify", store.folder, "--json")
    assert (verdict.exit_code, str(file) in verdict.stderr) == (1, True)
    assert [step["status"] for step in json.loads(verdict.stdout)] == ["verified", "damaged"]
    assert run("verify", store.folder, "--step", 1).exit_code == 0

    harm(files(tmp_path, 1)[file_index])
    shutil.copytree(store.folder, tmp_path / "copy")
    left = sorted((tmp_path / "copy").rglob("step-*/*"))
    with pytest.raises(DamageError, match=r"Every step .* is damaged"):
        Store(tmp_path / "copy").restore(state(0))
    with pytest.raises(mw.UsageError, match="has not restored"):
        Store(tmp_path / "copy", keep=1).save(3, state(3))
    assert sorted((tmp_path / "copy").rglob("step-*/*")) == left


def test_a_damaged_step_takes_no_whole_ones_place_and_can_be_saved_again(tmp_path):
    for step in (1, 4, 6):
        Store(tmp_path / "steps").save(step, state(step))
    for step in (4, 6):
        flip(files(tmp_path, step)[1])
    store = Store(tmp_path / "steps", keep=2)
    assert store.restore(state(0)) == 1
    kept = []
    for step in (2, 5, 6, 7):
        store.save(step, state(step))
        kept.append(store.steps())
    assert kept == [[1, 2, 4, 6], [2, 4, 5, 6], [5, 6], [6, 7]]
    store.open(6).verify()
    assert len(files(tmp_path, 6)) == 2


def piece(values, name="a"):
    return values["tensors"][name]["pieces"][0]


def split_into_rows(values, starts):
    """Store the tensor `a` as two pieces of one row each."""
    original = piece(values)
    values["tensors"]["a"]["pieces"] = [
        original | {"start": [start, 0], "shape": [1, 3], "offset": original["offset"] + 12 * i}
        for i, start in enumerate(starts)
    ]


def huge(values):
    values["tensors"]["a"]["shape"] = piece(values)["shape"] = [2**15, 2**13]
    piece(values)["checksums"] *= 2**10


def huge_in_a_huge_file(values):
    huge(values)
    piece(values, "b")["offset"] += 2**30 - 24
    values["files"][0]["size"] += 2**30 - 24


HOSTILE = {
    "parent": lambda values: values["files"][0].update(name="../step-1/x.safetensors"),
    "absolute": lambda values: values["files"][0].update(name="/x.safetensors"),
    "backslash": lambda values: values["files"][0].update(name="..\\x.safetensors"),
    "url": lambda values: values["files"][0].update(name="http://127.0.0.1/x.safetensors"),
    "a file twice": lambda values: values["files"].append(values["files"][0]),
    "no such file": lambda values: piece(values).update(file=1),
    "huge shape": lambda values: values["tensors"]["a"].update(shape=[2**20, 2**20]),
    "huge piece": huge,
    "huge file": huge_in_a_huge_file,
    "huge header": lambda values: values["files"][0].update(header_size=2**40),
    "huge and empty": lambda values: values["tensors"]["a"].update(shape=[0, 2**62], pieces=[]),
    "no pieces": lambda values: values["tensors"].update(c={"dtype": "int8", "shape": [2**40], "pieces": []}),
    "shared bytes": lambda values: values["tensors"].update(c=values["tensors"]["a"]),
    "overlap": lambda values: split_into_rows(values, (0, 0)),
    "outside": lambda values: split_into_rows(values, (0, 2)),
    "negative": lambda values: piece(values).update(offset=-1),
    "objects": lambda values: values["tensors"]["a"].update(dtype="object"),
    "no checksums": lambda values: piece(values).update(checksums=""),
    "another step": lambda values: values.update(step=7),
    "unknown node": lambda values: values.update(state={"pickle": "x"}),
    "a tensor twice": lambda values: values.update(
        state={"items": [["a", {"array": "numpy"}]] * 2 + [["z", {"array": "numpy"}]]}
    ),
    "deep": lambda values: values.update(state=json.loads("[" * 900 + "]" * 900)),
}


def rewrite(tmp_path, change):
    """Change the manifest of step 2, and give it the right checksum."""
    file = files(tmp_path)[0]
    values = json.loads(file.read_bytes())
    del values["checksum"]
    change(values)
    file.write_bytes(manifest.encode(values))


@pytest.mark.parametrize("name", HOSTILE)
def test_a_manifest_reaches_nothing_outside_and_allocates_nothing_large(store, tmp_path, name):
    rewrite(tmp_path, HOSTILE[name])
    tracemalloc.start()
    try:
        with pytest.raises(DamageError, match=r"is not valid|bytes, not"):
            store.restore({}, step=2)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_pieces_that_tile_are_valid_and_a_later_format_is_no_damage(store, tmp_path):
    rewrite(tmp_path, lambda values: split_into_rows(values, (1, 0)))
    assert store.open(2).shapes["a"] == (2, 3)
    rewrite(tmp_path, lambda values: values.update(format=2))
    with pytest.raises(mw.UsageError, match="format 2, from a later Meshwright"):
        store.restore(state(0))


def test_list_finds_a_runs_steps_and_says_what_each_is(store, tmp_path):
    (tmp_path / "steps/step-3").mkdir()
    (tmp_path / "steps/step-3/rank-0.x.part").touch()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/plan.json").write_text(json.dumps({"checkpoint": {"folder": store.folder}}))
    steps = json.loads(run("list", tmp_path / "run", "--json").stdout)
    assert [(step["step"], step["status"], step.get("metrics")) for step in steps] == [
        (1, "committed", {"loss": 1}),
        (2, "committed", {"loss": 0.5}),
        (3, "unfinished", None),
    ]
    assert "loss 0.5" in run("list", store.folder).stdout
    assert run("verify", store.folder).exit_code == 0
    assert run("list", tmp_path / "gone").exit_code == 2
    assert run("verify", store.folder, "--step=9").exit_code == 2
