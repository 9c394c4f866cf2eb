"""Each tracker's own reader finds one run, with every step once. `nox -s trackers` runs this on loopback alone."""

import gc
import json
import os

import pytest

import meshwright as mw
from meshwright_train import Manager
from meshwright_train.extensions import MLflow, Snapshot, TensorBoard, WandB
from tracker_services import MLflowService, WandBService, serving

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
EXPECTED = [(step, step / 4) for step in range(1, 7)]


def stop_and_resume(out, make):
    """Step 4 is logged, lost, and taken again."""

    def run(last):
        tracker = make()
        with Manager(out=out, steps=6, extensions=[tracker, Snapshot(3)]) as manager:
            for step in manager:
                if step == last:
                    raise KeyboardInterrupt
                manager.report({"train/loss (mean)": (step + 1) / 4, "note": "text", "_hidden": 1})
        return tracker

    with pytest.raises(KeyboardInterrupt):
        run(4)
    return run(None)


def train(out, tracker, steps, *, before=lambda step: None, every=2):
    with Manager(out=out, steps=steps, extensions=[tracker, Snapshot(every)]) as manager:
        for step in manager:
            before(step + 1)
            manager.report(loss=(step + 1) / 4)
    return tracker.run_id


@pytest.fixture
def mlflow_server(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with serving(MLflowService) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url.replace("//", "//me:hunter2@"))
        yield server


@pytest.fixture
def wandb_server(tmp_path, monkeypatch):
    import wandb

    with serving(WandBService) as server:
        settings = {"BASE_URL": server.url, "API_KEY": "a" * 40, "INIT_TIMEOUT": "2", "FINISH_TIMEOUT": "2"}
        settings |= {f"{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
        settings |= {"PROJECT": "theirs", "DIR": str(tmp_path / "logs"), "_DISABLE_STATS": "true"}
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        wandb.teardown()  # It reads its variables once.
        yield server
        server.status = None
        gc.collect()  # A run that is freed later would call on the process that has ended.
        wandb.teardown()


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    stop_and_resume(tmp_path, TensorBoard)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert sorted(events.Tags()["tensors"]) == ["seconds", "train/loss (mean)"]
    assert [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors("train/loss (mean)")] == EXPECTED


def test_mlflow(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.chdir(tmp_path)
    stop_and_resume(tmp_path / "a b", lambda: MLflow("mine", run_name="first"))
    client = MlflowClient(f"sqlite:///{tmp_path}/a b/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert (run.info.status, run.info.run_name) == ("FINISHED", "first")
    history = client.get_metric_history(run.info.run_id, "train/loss _mean_")
    assert sorted((metric.step, metric.value) for metric in history) == EXPECTED


@pytest.mark.parametrize("down", [range(5), range(3, 5), range(3, 9)], ids=["start", "middle", "end"])
def test_an_outage_of_mlflow_only_delays_its_metrics(tmp_path, mlflow_server, caplog, down):
    def switch(step):
        mlflow_server.status = 503 if step in down else None

    switch(0)
    train(tmp_path, MLflow(), 6, before=switch)
    metrics = [metric for request in mlflow_server.taken for metric in request.get("metrics", [])]
    losses = [(int(metric["step"]), metric["value"]) for metric in metrics if metric["key"] == "loss"]
    assert mlflow_server.refused.is_set()
    assert losses == (EXPECTED[:2] if 6 in down else EXPECTED)
    assert ("lacks the steps from 3" in caplog.text) == (6 in down)
    assert caplog.text.count("could not be copied") == 1
    assert "hunter2" not in caplog.text


def test_wrong_credentials_for_mlflow_are_refused_before_the_first_step(tmp_path, mlflow_server):
    mlflow_server.status = 401
    with pytest.raises(mw.UsageError, match="MLflow refuses this run"):
        train(tmp_path, MLflow(), 1, before=pytest.fail)


def test_mlflow_takes_its_variables_and_outlives_what_is_deleted(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "theirs")
    first = train(tmp_path, MLflow(), 2)
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")

    def seen(run_id):
        experiment = client.get_experiment(client.get_run(run_id).info.experiment_id)
        return experiment.name, sorted(metric.step for metric in client.get_metric_history(run_id, "loss"))

    assert seen(first) == ("theirs", [1, 2])
    client.delete_run(first)
    assert seen(train(tmp_path, MLflow(), 4)) == ("theirs", [3, 4])
    experiment_id = client.get_experiment_by_name("theirs").experiment_id

    def delete_experiment(step):
        if step == 7:
            client.delete_experiment(experiment_id)

    last = train(tmp_path, MLflow(), 8, before=delete_experiment)
    assert seen(last) == ("theirs-2", [7, 8])

    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.create_experiment("numbered"))
    assert seen(train(tmp_path / "b", MLflow(uri=client.tracking_uri), 1)) == ("numbered", [1])
    assert seen(train(tmp_path / "c", MLflow("given", uri=client.tracking_uri), 1)) == ("given", [1])
    monkeypatch.setenv("MLFLOW_RUN_ID", last)
    assert train(tmp_path / "d", MLflow(uri=client.tracking_uri), 1) == last


def test_wandb_takes_its_variables_and_outlives_a_deleted_run(tmp_path, wandb_server, caplog):
    first = train(tmp_path, WandB(), 2)
    wandb_server.deleted.add(first)
    second = train(tmp_path, WandB(), 4)
    sent = [
        (request["path"], json.loads(line)["_step"])
        for request in wandb_server.taken
        for line in request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
    ]
    assert sent == [(f"/files/me/theirs/{first if step < 3 else second}/file_stream", step) for step in range(1, 5)]
    assert f"goes on as {second}" in caplog.text
    assert list(tmp_path.glob("logs/wandb/run-*"))


def test_an_outage_of_wandb_ends_no_run_and_holds_none_for_ever(tmp_path, wandb_server, caplog):
    first = train(tmp_path, WandB(), 2, before=lambda step: setattr(wandb_server, "status", 503))
    assert train(tmp_path, WandB(), 4) == first
    (folder,) = tmp_path.glob("logs/wandb/offline-run-*")
    assert f"`wandb sync {folder}`" in caplog.text


def logged_rows(file):
    """The history in a .wandb file. That is a LevelDB log, which here is one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    header_size = 7  # Of the file, and of each record.
    data = file.read_bytes()
    offset = header_size
    while offset < len(data):
        size = int.from_bytes(data[offset + 4 : offset + 6], "little")
        start = offset + header_size
        offset = start + size
        if items := Record.FromString(data[start:offset]).history.item:
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_wandb_offline(tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    tracker = stop_and_resume(tmp_path, lambda: WandB(mode="offline"))
    losses = {}
    for file in tmp_path.glob("wandb/offline-run-*/*.wandb"):
        assert file.name == f"run-{tracker.run_id}.wandb"
        for row in logged_rows(file):
            losses[row["_step"]] = row["train/loss (mean)"]
    assert sorted(losses.items()) == EXPECTED
