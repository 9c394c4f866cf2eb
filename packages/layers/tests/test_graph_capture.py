"""Graph capture on the CPU: replayed steps, against the same steps run as usual."""

import ctypes

import pytest
import torch
from torch import nn

from meshwright import ops
from meshwright_layers.generation.graph_capture import torch as graph_capture

INPUTS = [torch.randn(2, 8, generator=torch.Generator().manual_seed(seed)) for seed in range(9)]


def calls_of(step, inputs=INPUTS, model=None):
    """How often the step's Python runs. The results are compared at the end, so none may be written over."""
    replayed = graph_capture.CpuGraphStep(model or nn.Identity())
    calls = []

    def counting_step(x):
        calls.append(x)
        return step(x)

    with torch.no_grad():
        found = [replayed(counting_step, x) for x in inputs]
        assert [x.tolist() for x in found] == [step(x).tolist() for x in inputs]
    return len(calls)


def in_place(x):
    total = torch.tensor([1.0, 2.0])
    total += x[:, 0]
    return torch.zeros_like(x).add_(x).mul_(total[:, None])


def with_autocast(x):
    with torch.autocast("cpu"):
        return ops.norm(x @ x.T).float() @ x


@pytest.mark.parametrize(
    "step",
    [
        lambda x: ops.gated_activation(ops.norm(x.T), x.T.flip(0)),
        lambda x: x.T.reshape(-1).sort().values.double(),
        lambda x: x[x.argmax(1) % 2],
        in_place,
        with_autocast,
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_python_runs_three_times(step, mode):
    with mode():
        assert calls_of(step) == 3


@pytest.mark.parametrize("step", [lambda x: x * 2 if x[0, 0] > 0 else -x, lambda x: x[x[:, 0] > 0].sum(0)])
def test_a_step_that_takes_another_course_is_recorded_again_but_not_for_ever(step):
    above = [x.abs() for x in INPUTS]
    below = [-x.abs() for x in INPUTS]
    assert calls_of(step, above + below) == 5
    assert calls_of(step, above + below + above + below + above) == 7 + 18


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * (x[0] > 0).tolist()[0],
        lambda x: x * bool(x.numpy()[0, 0] > 0),
        lambda x: x.tensor_split((x[0, :1] > 0).long())[0].sum(0),
        lambda x: (x + 1).t_() * 2,
    ],
)
def test_a_step_that_reads_memory_or_reshapes_in_place_is_not_replayed(step):
    assert calls_of(step, [x.abs() for x in INPUTS] + [-x.abs() for x in INPUTS]) == 18


def test_work_that_the_recording_cannot_see_is_found_by_the_comparison():
    def step(x):
        y = torch.empty_like(x)
        with torch._C.DisableTorchFunction():
            ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
        return y

    assert calls_of(step) == 9


def test_a_step_that_counts_is_run_once_a_call():
    count = torch.zeros(())
    replayed = graph_capture.CpuGraphStep(nn.Identity())
    assert [replayed(lambda x: count.add_(1) + 0, x).item() for x in INPUTS] == list(range(1, 10))


def test_a_large_step_is_not_kept(monkeypatch):
    monkeypatch.setattr(graph_capture, "_MOST_BYTES", 100)
    assert calls_of(lambda x: x + 1) == 3
    assert calls_of(lambda x: (x + 1) * 2) == 9


def test_a_hook_sees_every_call_and_a_changed_weight_is_used():
    model = nn.Sequential(nn.Linear(8, 3)).requires_grad_(False)
    seen = []
    replayed = graph_capture.CpuGraphStep(model)
    for i, x in enumerate(INPUTS):
        if i == 6:
            model[0].register_forward_hook(lambda *_: seen.append(1))
        model[0].weight.mul_(2)
        assert torch.equal(replayed(model, x), nn.functional.linear(x, model[0].weight, model[0].bias))
    assert len(seen) == 3
