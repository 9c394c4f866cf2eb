"""Kills `meshwright train` at random moments and runs it again, and compares the end with a run that was left alone.

nox -s kills -- [KILLS] [SEED]
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil

import tiny
from commands import COMMAND, flags, log_of

STEPS_PER_KILL = 5


def campaign(folder, framework, workers, background, count, seed):
    """Counts the kills by what they interrupted."""
    rng, steps, out = random.Random(seed), STEPS_PER_KILL * count + 2, folder / "killed"
    # Wide, and with short rows, so that saving takes about as long as training.
    base = tiny.save(folder / "base", "llama", hidden_size=256, intermediate_size=1024)
    settings = flags(
        framework=framework,
        precision__name="32-true",
        model__dropout=0.1,
        data__seq_len=48,
        data__batch_size=2,
        train__steps=steps,
        executor__workers=workers,
        mesh="fsdp:-1",
        checkpoint__background=str(background).lower(),
    )
    job = [
        *COMMAND,
        "train",
        "--model",
        base,
        "--data",
        tiny.write_rows(folder / "rows.jsonl", tiny.chats(9)),
        *settings,
    ]
    again = [*job, "--out", out, *flags(checkpoint__every=1, checkpoint__keep=1)]
    finish([*job, "--out", folder / "whole"])
    moments = Counter()
    while moments.total() < count:
        before, lines = saved(out), logged(out)
        with subprocess.Popen(again, stderr=subprocess.PIPE, text=True) as process:
            try:
                moment = wait(process, out, rng, lines)
                everyone = [driver := psutil.Process(process.pid), *driver.children()]
                for victim in rng.choice([everyone, [rng.choice(everyone)]]):
                    with suppress(psutil.NoSuchProcess):
                        victim.send_signal(signal.SIGKILL)
                errors = process.communicate(timeout=120)[1]  # Which ends when the last worker has.
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL or "SIGKILL" in errors, errors
        assert "damaged" not in errors, errors
        assert saved(out) >= before
        assert moment == "starting" or not before or f"Resuming after step {before}," in errors, errors
        moments["saving" if moment != "starting" and any(out.glob("checkpoints/*/*.part")) else moment] += 1
    assert f"Resuming after step {saved(out)}," in finish(again)
    for found, wanted in zip(log_of(out), log_of(folder / "whole"), strict=True):
        assert found | {"seconds": 0} == wanted | {"seconds": 0}
    assert len({(run / "model/model.safetensors").read_bytes() for run in (out, folder / "whole")}) == 1
    assert sorted(path.parent.name for path in out.glob("checkpoints/*/manifest.json")) == [f"step-{steps}"]
    assert not [*out.rglob("*.part"), *out.rglob("*.tmp")]
    return moments


def wait(process, out, rng, lines):
    """Until a random moment: soon after the run has claimed its folder, or within a step's time after a new step."""
    is_early, began = rng.random() < 0.15 and lines > 1, time.time()
    goal, step_began, step_seconds = max(lines, 1) + rng.randint(1, 2), None, 0.1
    while is_early and not holds_lock(process) and process.poll() is None:
        time.sleep(0.01)
    while not is_early and lines < goal:
        assert process.poll() is None, process.stderr.read()
        assert time.time() - began < 300
        if (now := logged(out)) > lines:
            lines, step_began, step_seconds = now, time.time(), time.time() - (step_began or time.time() - 0.1)
        time.sleep(0.002)
    time.sleep(rng.uniform(0, 0.5 if is_early else min(step_seconds, 0.2)))
    return "starting" if is_early else "training"


def holds_lock(process):
    with suppress(psutil.Error):
        family = [driver := psutil.Process(process.pid), *driver.children()]
        return any(file.path.endswith("checkpoints/.lock") for each in family for file in each.open_files())


def logged(out):
    with suppress(FileNotFoundError):
        return (out / "log.jsonl").read_bytes().count(b"\n")
    return 0


def saved(out):
    return max((int(path.parent.name[5:]) for path in out.glob("checkpoints/*/manifest.json")), default=0)


def finish(arguments):
    done = subprocess.run(arguments, capture_output=True, text=True, check=False, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stderr


if __name__ == "__main__":
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    kills, first_seed = [*map(int, sys.argv[1:]), 0][:2] if sys.argv[1:] else (104, 0)
    total, cases = Counter(), list(product(("torch", "jax"), (1, 2), (False, True)))
    for number, case in enumerate(cases):
        with tempfile.TemporaryDirectory() as scratch:
            total += (found := campaign(Path(scratch), *case, -(-kills // len(cases)), first_seed + number))
        print("{}, {} worker(s), background {}: identical after".format(*case), dict(found), flush=True)
    print(f"{total.total()} kills: {dict(total)}")
