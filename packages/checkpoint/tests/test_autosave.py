"""Intervals, signals and exceptions, in one process."""

import copy
import multiprocessing
import signal
import time

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright_checkpoint import Autosave, SignalError, Store


def make_state():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True), "seen": torch.zeros(())}


def train(store, steps, at=None, **intervals):
    """`at` maps a step and a moment in it to what happens then."""
    state = make_state()

    def reach(step, moment):
        if at and (step, moment) in at:
            at[step, moment]()

    start = store.restore(state)
    with Autosave(store, state, **intervals) as autosave:
        for step in range(start + 1, steps + 1):
            state["seen"] += 1
            loss = state["model"](torch.randn(8, 4)).square().mean()
            loss.register_hook(lambda _, step=step: reach(step, "backward"))
            loss.backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            reach(step, "updated")
            autosave.mark(step)
            reach(step, "evaluating")
            autosave.finished(step)
    return copy.deepcopy(state["model"].state_dict()), state["seen"]


def fail():
    raise ZeroDivisionError


def send(*numbers):
    def raise_signals():
        for number in numbers:
            signal.raise_signal(number)

    return raise_signals


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("moment", "event", "error", "kept"),
    [
        ((6, "backward"), fail, ZeroDivisionError, [4, 5]),  # After it, nothing is pruned.
        ((5, "backward"), fail, ZeroDivisionError, [4]),
        ((6, "updated"), fail, ZeroDivisionError, [4]),
        ((6, "evaluating"), fail, ZeroDivisionError, [4, 6]),
        ((1, "backward"), fail, ZeroDivisionError, []),
        ((6, "backward"), send(signal.SIGTERM, signal.SIGTERM), SignalError, [6]),
        ((6, "updated"), send(signal.SIGINT), SignalError, [6]),
        ((6, "updated"), send(signal.SIGINT, signal.SIGINT), KeyboardInterrupt, [4]),
    ],
)
def test_the_last_finished_step_is_saved_and_resumes_bit_for_bit(tmp_path, background, moment, event, error, kept):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    with pytest.raises(error), Store(tmp_path / "run", keep=1, background=background) as store:
        train(store, 9, {moment: event}, every=4)
    assert store.steps() == kept
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    torch.testing.assert_close(train(store, 9), train(Store(tmp_path / "alone"), 9), rtol=0, atol=0)


def test_steps_minutes_and_sigusr1_save_and_go_on(tmp_path):
    events = {(2, "backward"): send(signal.SIGUSR1), (7, "updated"): lambda: time.sleep(1.3)}
    store = Store(tmp_path)
    train(store, 9, events, every=5, minutes=0.02)
    assert {2, 5, 7, 9} <= set(store.steps()) != set(range(1, 10))


def test_a_stop_that_comes_after_the_last_step_is_not_swallowed(tmp_path):
    heard = []
    former = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    try:
        with Autosave(Store(tmp_path), {}):
            signal.raise_signal(signal.SIGTERM)
            assert not heard
    finally:
        signal.signal(signal.SIGTERM, former)
    assert heard


@pytest.mark.parametrize("donates", [False, True])
def test_in_jax_the_last_step_is_saved_unless_it_was_donated(tmp_path, warnings, donates):
    state = {"w": jnp.zeros(3)}
    update = jax.jit(lambda w: w + 1, donate_argnums=[0] if donates else [])

    def loop():
        with Autosave(Store(tmp_path), state) as autosave:
            state["w"] = update(state["w"])
            autosave.finished(1)
            state["w"] = update(state["w"])
            fail()

    with pytest.raises(ZeroDivisionError):
        loop()
    if donates:
        assert Store(tmp_path).restore(state) == 0
        assert "No step was saved" in warnings()
    else:
        assert Store(tmp_path).restore(state) == 1
        assert state["w"].tolist() == [1, 1, 1]


def test_a_jax_loop_that_leaves_the_state_behind_is_refused(tmp_path):
    def loop(state):
        with Autosave(Store(tmp_path), state, every=1) as autosave:
            state = {"w": state["w"] + 1}
            autosave.finished(1)

    with pytest.raises(mw.UsageError, match="the JAX arrays that it began with"):
        loop({"w": jnp.zeros(3)})
    assert not Store(tmp_path).steps()


def test_a_run_that_went_back_cannot_write_over_its_later_steps(tmp_path):
    store = Store(tmp_path)
    train(store, 4, every=2)
    state = make_state()
    store.restore(state, step=2)
    with pytest.raises(mw.UsageError, match="holds step 4"), Autosave(store, state):
        pass


def test_a_step_that_was_rescued_before_its_evaluation_can_become_the_best(tmp_path):
    store = Store(tmp_path, keep=1, best="loss")
    with pytest.raises(ZeroDivisionError):
        train(store, 4, {(3, "evaluating"): fail})
    state = make_state()
    store.restore(state)
    with Autosave(store, state, every=1) as autosave:
        autosave.finished(3, {"loss": 0.1})
        autosave.finished(4, {"loss": 0.9})
    assert (store.steps(), store.best_step()) == ([3, 4], 3)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_still_be_terminated(tmp_path):
    context = multiprocessing.get_context("fork")
    ready = context.Event()

    def sleep():
        ready.set()
        time.sleep(20)

    with Autosave(Store(tmp_path), {}):
        child = context.Process(target=sleep)
        child.start()
        ready.wait()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM
