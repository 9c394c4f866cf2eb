"""The commands in several processes."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time

import fsspec
import peft
import psutil
import pytest
from safetensors.numpy import load_file

import tiny
from choosing import slow
from commands import COMMAND, assert_same_log, flags, log_of, torchrun, torchrun_environment
from meshwright.testing import assert_close
from meshwright_checkpoint import Store
from oracles import dequantized, loss_on, stock

SETTINGS = {
    "precision__name": "32-true",
    "data__seq_len": 64,
    "data__batch_size": 3,
    "train__steps": 3,
    "optimizer__eps": 1e-4,
}
QLORA = {"quant__name": "nf4", "lora__rank": 4, "optimizer__lr": 0.01}
# Makes each worker's Python note when it tokenizes, or fail at its second step.
SABOTAGE = """
import os
if "RANK" in os.environ:
    import meshwright_train.finetune.data.corpus as corpus
    from meshwright_train.finetune.engine import Engine
    tokenize, step, steps = corpus.tokenize, Engine.accumulate, []
    open(os.path.join(os.path.dirname(__file__), f"pid-{os.getpid()}"), "w").close()

    def noting(*arguments):
        open(os.path.join(os.path.dirname(__file__), f"tokenized-{os.getpid()}"), "w").close()
        return tokenize(*arguments)

    def failing(*arguments):
        steps.append(1)
        if os.environ["RANK"] == os.environ.get("FAILING") and len(steps) == 2:
            raise ZeroDivisionError("in step 2")
        return step(*arguments)

    corpus.tokenize, Engine.accumulate = noting, failing
"""


@pytest.fixture
def sabotaged(tmp_path):
    """An environment whose workers run SABOTAGE, and the folder of their notes."""
    (folder := tmp_path / "site").mkdir()
    (folder / "sitecustomize.py").write_text(SABOTAGE)
    return os.environ | {"PYTHONPATH": str(folder)}, folder


def workers_left(folder):
    pids = [int(path.name.partition("-")[2]) for path in folder.glob("pid-*")]
    assert len(pids) == 2
    return list(filter(psutil.pid_exists, pids))


@pytest.mark.parametrize(
    ("framework", "family", "mesh", "method"),
    [("torch", "gpt2", "tp:2", {}), slow("torch", "gpt2", "fsdp:2,tp:2", {}), slow("jax", "mixtral", "ep:2", QLORA)],
)
def test_training_gives_the_log_and_the_model_of_one_worker(command, files, tmp_path, framework, family, mesh, method):
    base = tiny.save(tmp_path / "base", family, **({"num_local_experts": 4} if family == "mixtral" else {}))
    job, settings = (
        ("train", "--model", base, "--data", files[0], "--json"),
        SETTINGS | method | {"data__eval": files[1]},
    )
    command(*job, "--out", tmp_path / "one", **settings)
    workers = 2 ** mesh.count(":")
    arguments = [
        *job,
        "--out",
        tmp_path / "many",
        "--framework",
        framework,
        *flags(**settings, mesh=mesh, executor__workers=workers),
    ]
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Held-out loss before") == 1
    result = json.loads(done.stdout)
    assert_same_log(log_of(tmp_path / "many"), log_of(tmp_path / "one"))
    (found,), (wanted,) = (
        map(load_file, (tmp_path / name / "model").glob("*.safetensors")) for name in ("many", "one")
    )
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        assert_close(found[name], value, 1e-3, label=name)
    model = (
        peft.PeftModel.from_pretrained(dequantized(stock(base)), result["model"]) if method else stock(result["model"])
    )
    rows = command("data", tmp_path / "many/plan.json", "--data", files[1], "--json")
    assert loss_on(model, rows) == pytest.approx(result["eval_loss"], rel=1e-4)


@pytest.mark.slow
def test_seven_rows_evaluate_alike_on_1_2_and_4_workers(command, files, tmp_path):
    job = "eval", "--model", tiny.save(tmp_path / "base", "llama"), "--data", files[1], "--json"
    settings = {"precision__name": "32-true", "data__pack": "false", "data__micro_batch_size": 1, "data__seq_len": 64}
    one, *others = (command(*job, executor__workers=workers, **settings) for workers in (1, 2, 4))
    assert others == [pytest.approx(one, rel=1e-5)] * 2


@pytest.mark.slow
def test_under_torchrun_one_process_tokenizes_and_one_prints(command, files, tmp_path, sabotaged):
    environment, notes = sabotaged
    job = "train", "--model", tiny.save(tmp_path / "base", "llama"), "--data", files[0], "--json", *flags(**SETTINGS)
    done = subprocess.run(
        [sys.executable, *torchrun(2, tmp_path / "meeting"), "-m", "meshwright", *job, "--out", tmp_path / "two"],
        env=environment | torchrun_environment(tmp_path / "meeting"),
        capture_output=True,
        text=True,
        check=False,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["loss"] == pytest.approx(command(*job, "--out", tmp_path / "one")["loss"], rel=1e-5)
    assert len(list(notes.glob("tokenized-*"))) == 1


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_a_worker_that_raises_ends_the_run_with_its_traceback(files, tmp_path, sabotaged, framework):
    environment, notes = sabotaged
    job = "train", "--model", tiny.save(tmp_path / "base", "llama"), "--data", files[0], "--out", tmp_path / "out"
    done = subprocess.run(
        [*COMMAND, *job, "--framework", framework, *flags(**SETTINGS, executor__workers=2)],
        env=environment | {"FAILING": "1"},
        capture_output=True,
        text=True,
        check=False,
        timeout=200,
    )
    assert done.returncode == 1
    assert all(words in done.stderr for words in ("Raised in worker 1", "in failing", "ZeroDivisionError: in step 2"))
    assert len(log_of(tmp_path / "out")) == 1
    # The other worker was waiting in a collective, and has saved its share all the same.
    Store(tmp_path / "out/checkpoints").open(1).verify()
    assert len(list(notes.glob("tokenized-*"))) == 1
    assert not workers_left(notes)


def test_ctrl_c_saves_and_leaves_no_worker(files, tmp_path, sabotaged):
    (environment, notes), log = sabotaged, tmp_path / "out/log.jsonl"
    job = "train", "--model", tiny.save(tmp_path / "base", "llama"), "--data", files[0], "--out", log.parent
    # A test runner in the background may have been told to ignore Ctrl-C.
    start = "import signal; signal.signal(2, signal.default_int_handler); from meshwright.cli import main; main()"
    arguments = [sys.executable, "-c", start, *job, *flags(**SETTINGS | {"train__steps": 10**6}, executor__workers=2)]
    with subprocess.Popen(
        arguments, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as driver:
        try:
            while driver.poll() is None and not (log.exists() and log.stat().st_size):
                time.sleep(0.1)
            os.killpg(driver.pid, signal.SIGINT)
            errors = driver.communicate(timeout=30)[1]
        finally:
            driver.kill()
    assert driver.returncode != 0
    assert f"Interrupted by SIGINT. Step {len(log_of(log.parent))} is saved" in errors
    assert Store(log.parent / "checkpoints").steps() == [len(log_of(log.parent))]
    assert "Traceback" not in errors
    assert not workers_left(notes)


def piping(path, data):
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=(data,), daemon=True).start()
    return path


def test_two_workers_train_on_every_kind_of_stream(command, files, tmp_path):
    job = "train", "--model", tiny.save(tmp_path / "base", "llama"), "--json", *flags(**SETTINGS)
    (template := tmp_path / "template").write_text(tiny.TEMPLATE)
    sources = json.dumps([str(files[0])] * 2)
    wanted = command(*job, "--out", tmp_path / "one", data__train=sources, data__eval=files[1])
    sources = json.dumps([str(piping(tmp_path / "pipe", files[0].read_bytes())), "/dev/stdin"])
    arguments = [*COMMAND, *job, "--out", tmp_path / "two", *flags(data__train=sources, executor__workers=2)]
    line = '"${@:4}" --set data.eval=<(cat "$2") --set data.chat_template=<(cat "$3") < "$1"'
    (scratch := tmp_path / "scratch").mkdir()
    done = subprocess.run(
        ["bash", "-c", f"exec {line}", "bash", *files, template, *arguments],
        env=os.environ | {"TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
        check=False,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    assert_same_log(log_of(tmp_path / "two"), log_of(tmp_path / "one"))
    assert json.loads(done.stdout)["eval_loss"] == pytest.approx(wanted["eval_loss"], rel=1e-4)
    stored = json.loads((tmp_path / "two/plan.json").read_text())["data"]["train"]
    assert [source["path"] for source in stored] == json.loads(sources)
    assert not list(scratch.glob("meshwright-*"))


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_under_a_launcher_one_process_reads_a_pipe_for_all(command, files, tmp_path, framework):
    job = "eval", "--model", tiny.save(tmp_path / "base", "llama"), "--json", *flags(precision__name="32-true")
    pipe = piping(tmp_path / "pipe", files[1].read_bytes().replace(b"\n", b" " * 200_000 + b"\n"))
    launcher = sys.executable, *torchrun(2, tmp_path / "meeting")
    done = subprocess.run(
        [*launcher, "-m", "meshwright", *job, "--framework", framework, "--data", pipe],
        env=os.environ | torchrun_environment(tmp_path / "meeting"),
        capture_output=True,
        text=True,
        check=False,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == pytest.approx(command(*job, "--data", files[1]), rel=1e-4)


def test_a_stream_is_refused_for_workers_that_run_elsewhere(command, tmp_path):
    job = "eval", "--model", tmp_path, "--data", "/dev/stdin", "--dry-run"
    assert "Save it to a file or a URL" in command(*job, executor__name="slurm", status=2).stderr


def test_mistakes_in_workers_are_usage_errors(command, files, tmp_path):
    base = tiny.save(tmp_path / "base", "llama")
    job = "train", "--model", base, "--data", files[0], "--out", tmp_path / "out"
    assert (
        "Set mesh.tp to 1, or use a multiple of 2 devices (executor.workers)"
        in command(*job, mesh__tp=2, status=2).stderr
    )
    (tmp_path / "out").mkdir()
    (tmp_path / "out/log.jsonl").write_text("somebody's")
    assert "would overwrite" in command(*job, executor__workers=2, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_bf16_and_dropout_train_on_a_mesh(command, files, tmp_path, framework):
    job = "train", "--model", tiny.save(tmp_path / "base", "mixtral", num_local_experts=4), "--data", files[0], "--json"
    settings = (
        SETTINGS
        | QLORA
        | {"precision__name": "bf16-mixed", "model__dropout": 0.1, "lora__dropout": 0.1, "data__eval": files[1]}
    )
    settings |= {"train__steps": 8, "executor__workers": 2, "mesh": {"torch": "sp:2", "jax": "fsdp:2"}[framework]}
    result = command(*job, "--out", tmp_path / "out", "--framework", framework, **settings)
    assert result["eval_loss"] < result["eval_loss_before"] - 1
    again = command(
        "eval", "--model", result["model"], "--data", files[1], "--json", data__seq_len=64, precision__name="32-true"
    )
    assert again["loss"] == pytest.approx(result["eval_loss"], rel=0.03)


def test_a_slurm_job_gets_its_model_from_the_cache_and_no_token(command, files, tmp_path, monkeypatch):
    job, keys = ("train", "--model", "distilbert/distilgpt2", "--data", files[0]), {"model__token": "hf_secret"}
    monkeypatch.chdir(tmp_path)
    script = command(*job, "--dry-run", executor__name="slurm", executor__nodes=2, **keys).stdout
    assert "#SBATCH --nodes=2\n" in script
    assert "hf_secret" not in script
    plan = json.loads(shlex.split(script)[-1])["plan"]
    assert (plan["model"]["offline"], plan["out"]) == (True, str(tmp_path / "runs/distilgpt2"))
    assert not (tmp_path / "slurm").exists()
    assert "submits no script" in command(*job, "--dry-run", status=2).stderr
    said = command(*job, "--dry-run", executor__name="slurm", executor__offline="false", status=2, **keys).stderr
    assert "model.token would stand in the job's script" in said


def test_urls_that_are_wrong_or_not_for_this_command_are_explained(command, files, tmp_path):
    job = "--model", tiny.save(tmp_path / "base", "llama"), "--data"
    assert "memory://d/none.jsonl does not exist" in command("eval", *job, "memory://d/none.jsonl", status=2).stderr
    assert "Copy the run here" in command("export", "s3://runs/a", "--to=merged", "--out=b", status=2).stderr
    fsspec.filesystem("memory").pipe("taken/log.jsonl", b"somebody's")
    assert "would overwrite (log.jsonl)" in command("train", *job, files[0], "--out=memory://taken", status=2).stderr
