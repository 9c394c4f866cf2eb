"""Options, scripts and lists of hosts. Nothing here starts Ray or SLURM."""

import json
import random
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

import meshwright as mw
from meshwright.cli import main
from meshwright_cluster import RayExecutor, records
from meshwright_cluster.hosts.inventory import from_file, make_host, tpu_variables
from meshwright_cluster.workers.agent import Site, world_variables


def script(*arguments, **keys):
    plan = mw.Plan(executor={"name": "slurm", **keys})
    return plan.executor.script(json.dumps, plan, *arguments)


def odd_text(seed):
    rng = random.Random(seed)
    return "".join(rng.choices([*" '\";$`\\#%&|<>(){}*?~!é", "$(touch gotcha)", "a", "\n"], k=rng.randrange(1, 20)))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"name": "ray", "tpu": "v5e-16"}, "is no TPU topology"),
        ({"name": "ray", "tpu": "v5e:4x4", "workers": 3}, "there are 4 for the hosts of 1 x v5e:4x4"),
        ({"name": "ray", "slices": 2}, "needs a kind of slice"),
        ({"name": "ray", "workers": 2, "min_workers": 3}, "more than the 2 worker"),
        ({"name": "ray", "resources": {"GPU": 1}}, "cannot have GPU"),
        ({"name": "ray", "adress": "auto"}, "Did you mean address"),
        ({"name": "slurm", "time": 7200}, "text in quotes"),
        ({"name": "slurm", "time": "2"}, "Lower save_seconds"),
        ({"name": "slurm", "nodes": 2, "workers": 3}, "cannot share 2 node"),
        ({"name": "slurm", "sbatch": {"--gpus_per_node": 4}}, "set executor.gpus_per_node instead"),
        ({"name": "slurm", "sbatch": {"mem 4G\n": 4}}, "not the long name"),
        ({"environment": {"A;B": "secret"}}, "cannot be that: 'A;B' is not the name"),
        ({"hang_seconds": 1}, "3 or more"),
    ],
)
def test_mistakes_are_named(keys, words):
    with pytest.raises(mw.UsageError, match=words):
        mw.Plan(executor=keys)


def test_one_plan_serves_every_executor(caplog):
    plan = mw.Plan(
        executor={"name": "slurm", "workers": 4, "partition": "a", "failures": 2, "environment": {"KEY": "secret"}}
    )
    assert not caplog.text
    for name in ("local", "ray"):
        other = plan.replace({"executor.name": name}).executor
        assert (other.name, other.workers, other.failures) == (name, 4, 2)
    assert caplog.messages == ["executor.partition has no effect here: it is for slurm."] * 2
    assert "secret" not in json.dumps(plan.to_dict())
    with pytest.raises(mw.UsageError, match=r"executor.workers cannot be 0"):
        RayExecutor(workers=0)


def test_workers_follow_the_machines():
    plan = mw.Plan(executor={"name": "slurm", "nodes": 2, "gpus_per_node": 4})
    assert plan.executor.workers == 8
    assert plan.replace({"executor.nodes": 3}).executor.workers == 12
    for topology, workers in {"v5e:2x4": 2, "v6e:4x4": 8, "v4:2x2x1": 2, "v5p:2x2x4": 8}.items():
        assert RayExecutor(tpu=topology, slices=2).workers == workers


def test_the_script_has_what_the_plan_says():
    keys = {"nodes": 4, "min_workers": 9, "gpus_per_node": 8, "partition": "big", "account": "lab", "time": "1-0"}
    lines = script(
        **keys, setup=["module load cuda"], sbatch={"mem": "0", "exclusive": True, "hold": False}
    ).splitlines()
    wanted = "nodes=2-4 ntasks-per-node=8 gpus-per-node=8 partition=big account=lab time=1-0"
    wanted += " signal=B:USR1@120 requeue mem=0 exclusive"
    assert {f"#SBATCH --{option}" for option in wanted.split()} <= {*lines}
    assert "module load cuda" in lines
    assert not [line for line in lines if "hold" in line and line.startswith("#")]


@pytest.mark.parametrize("seed", range(12))
def test_bash_passes_any_text_through_a_script(tmp_path, seed):
    text = odd_text(seed)
    python = tmp_path / "py thon;"
    python.write_text(
        f"#!{sys.executable} -S\nimport json, os, sys; print(json.dumps([os.environ['WORD'], sys.argv[-1]]))"
    )
    python.chmod(0o755)
    given = script(text, environment={"WORD": text}, python=str(python), sbatch={"comment": text.replace("\n", "")})
    word, job = json.loads(subprocess.run(["bash"], input=given, cwd=tmp_path, text=True, capture_output=True).stdout)
    assert [word] == json.loads(job)["arguments"] == [text]
    assert not (tmp_path / "gotcha").exists()


def test_what_no_job_can_carry_is_refused():
    with pytest.raises(mw.UsageError, match="cannot have a line break"):
        script(partition="a\ntouch gotcha")
    with pytest.raises(mw.UsageError, match="Argument 1 is not JSON"):
        script({1, 2})
    with pytest.raises(mw.UsageError, match=r"cannot import .*lambda"):
        script(lambda: 1)


@pytest.mark.parametrize("seed", range(12))
def test_a_dry_run_quotes_what_ssh_and_the_remote_shell_get(tmp_path, monkeypatch, seed):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    text = odd_text(seed)
    done = CliRunner().invoke(main, ["cluster", "up", f"--host={text}", f"--python={text}", "--dry-run", "--json"])
    *ssh, separator, host, remote, _, request = shlex.split(json.loads(done.stdout)[0])
    assert (separator, host, shlex.split(remote)[0], json.loads(request)["token"]) == ("--", text, text, "TOKEN")
    assert "-oStrictHostKeyChecking=yes" in ssh
    assert not list(tmp_path.iterdir())


LIST = "# Ours\n- head\n- host: 10.0.0.2\n  gpus: 8\n  identity: keys/é\n"


@pytest.mark.parametrize(
    "saved",
    [
        LIST.encode(),
        LIST.encode("utf-8-sig"),
        LIST.encode("utf-16"),
        LIST.replace("\n", "\r\n\r\n").encode(),
        f"---\nhosts:\n{LIST}".encode(),
    ],
)
def test_a_list_of_hosts_however_it_was_saved(tmp_path, saved):
    file = tmp_path / "hosts.YML"
    file.write_bytes(saved)
    found = [(host.host, host.gpus, host.identity) for host in from_file(file, {"gpus": 1})]
    assert found == [("head", 1, None), ("10.0.0.2", 8, tmp_path / "keys/é")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a\nb\n", "should be a list"),
        ("- a\n- host: b\n  gpu: 1\n", "entry 2: A host has no key gpu. Did you mean gpus"),
        ("- host: a\n  host: b\n", "given 2 times"),
        ("- no\n", "Write a name in quotes"),
        ("- host: 10.10\n", "in quotes"),
        ("- host:\n  gpus: 1\n", "host is empty"),
        ("- user: me\n", "no host is named"),
        ("- {host: a, slice: s}\n", "needs its kind"),
        ("- {host: a, tpu: 'v5e:4x4'}\n", "has 4 host"),
    ],
)
def test_a_faulty_list_is_refused(tmp_path, text, words):
    file = tmp_path / "hosts.yaml"
    file.write_text(text)
    with pytest.raises(mw.UsageError, match=words):
        tpu_variables("c", from_file(file, {}))


def test_only_its_user_can_read_a_record(tmp_path):
    file = tmp_path / "default" / "cluster.json"
    for token in ("first", "second"):
        records.write(file, {"token": token})
        assert records.read(file) == {"token": token}
        assert [path.stat().st_mode & 0o777 for path in (file.parent, *file.parent.iterdir())] == [0o700, 0o600]


def test_hosts_fill_slices_in_their_order():
    hosts = [make_host({"host": "h", "tpu": "v4:2x2x2", "slice": name}) for name in (None, "x", None, None, "x", None)]
    found = [(environ["TPU_NAME"][-1], environ["TPU_WORKER_ID"]) for environ in tpu_variables("c", hosts)]
    assert found == [("0", "0"), ("x", "0"), ("0", "1"), ("1", "0"), ("x", "1"), ("1", "1")]


def test_unequal_hosts_number_their_own_workers():
    worlds = world_variables([Site(node, f"10.0.0.{node}", 1, "", None) for node in "1123"])
    assert [(world["LOCAL_RANK"], world["LOCAL_WORLD_SIZE"]) for world in worlds] == [
        ("0", "2"),
        ("1", "2"),
        ("0", "1"),
        ("0", "1"),
    ]
    assert {world["MASTER_ADDR"] for world in worlds} == {"10.0.0.1"}
