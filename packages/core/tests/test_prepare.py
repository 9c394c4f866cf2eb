import pytest
import torch
from flax import nnx
from torch import nn

import meshwright as mw
from meshwright.descriptions import Transform
from meshwright.modules import layout_of, linear_sites
from meshwright.testing import installed

pytestmark = pytest.mark.usefixtures("garden")


def noting(name, stage, section="garden", log=None):
    def transform(preparation):
        def work():
            preparation.changed(f"layers.{len(name)}", name)
            if log is not None:
                log.append(name)

        return work

    return Transform(name, transform, stage=stage, section=section)


@pytest.mark.parametrize("model", [lambda: nn.Linear(2, 2), lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0))])
def test_transforms_run_by_stage_if_the_plan_has_their_section(plugin, model):
    transforms = [noting("last", "sharding"), noting("absent", "adapters", "rounding"), noting("first", "kernels")]
    with installed(plugin(transforms=transforms)):
        prepared = mw.prepare(model(), mw.Plan())
    assert [note.detail for note in mw.report(prepared).notes if note.changed] == ["first", "last"]
    assert "1 x layers.*  first" in str(mw.report(prepared))


def test_nothing_changes_unless_every_transform_accepts(plugin):
    def refuse(preparation):
        raise mw.UsageError("no")

    log = []
    transforms = [noting("first", "kernels", log=log), Transform("refuse", refuse, stage="sharding", section="garden")]
    with installed(plugin(transforms=transforms)), pytest.raises(mw.UsageError):
        mw.prepare(nn.Linear(2, 2), mw.Plan())
    assert log == []


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: mw.prepare({}, mw.Plan()), "not dict"),
        (lambda: mw.prepare(nn.Linear(2, 2), {}), "takes a Plan"),
        (lambda: mw.prepare(nn.Linear(2, 2), mw.Plan(framework="jax")), "this is a torch model"),
        (lambda: mw.prepare(nn.Linear(2, 2), mw.Plan(device="cuda:99")), "not available to PyTorch"),
        (lambda: mw.prepare(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), mw.Plan(device="cpu:99")), "not available to JAX"),
        (lambda: mw.prepare(mw.prepare(nn.Linear(2, 2), mw.Plan()), mw.Plan()), "already prepared"),
    ],
)
def test_mistakes_are_refused(call, words):
    with pytest.raises(mw.UsageError, match=words):
        call()


def test_layouts_give_each_parameters_axes():
    layouts = [layout_of(nn.Linear(3, 5)), layout_of(nnx.Linear(3, 5, rngs=nnx.Rngs(0)))]
    assert [(layout.in_features, layout.out_features) for layout in layouts] == [(3, 5), (3, 5)]
    weights = [layout.parameters["weight"] for layout in layouts]
    assert [(w.path, w.out_axis, w.in_axis) for w in weights] == [("weight", -2, -1), ("kernel", -1, -2)]


def test_a_subclass_of_linear_counts_only_if_it_acts_as_one():
    class Same(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias

    class Router(nn.Linear):
        def forward(self, x):
            return super().forward(x).softmax(-1)

    with torch.device("meta"):
        model = nn.ModuleDict({"same": Same(3, 5), "router": Router(3, 5)})
    assert [site.path for site in linear_sites(model)] == ["same"]
