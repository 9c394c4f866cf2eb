"""Users' own torch modules and loops on 4 processes, each against the same code on one."""

import os
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import TestCase

import numpy as np
import torch
from cases import ATTENTIONS, BRANCHES, PATTERNS, attention_inputs, refused, run_all
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
import meshwright_sharding as sharding
from meshwright.descriptions import Kernel, Strategy
from meshwright.ops._attention import reference
from meshwright.testing import assert_close, installed

RANK = int(os.environ["RANK"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(10)
        self.up = nn.Linear(10, 24)
        self.down = nn.Linear(24, 10)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Net(nn.Module):
    """With a scalar, a tied head, and sizes that 4 does not divide."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(67, 10, padding_idx=40)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(10, 67, bias=False)
        self.scale = nn.Parameter(torch.tensor(0.3))
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.scale * self.head(x)


def model_pair(kind):
    """One model that is the same everywhere, and one that is so only on rank 0."""
    torch.manual_seed(0)
    dense = kind()
    torch.manual_seed(RANK)
    return dense, kind()


def assert_same(found, wanted, tolerance=1e-5):
    found = sharding.gather(found)
    for name, value in wanted.items():
        assert (value is None) == (found[name] is None), name
        if value is not None:
            assert_close(found[name], value.detach(), tolerance, 1e-7, label=name)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def check_loop(plan, batch_sizes=(7, 1, 4), **options):
    """The loop of the manual, with uneven batches and a clip that bites."""
    dense, model = model_pair(Net)
    batches = [torch.randint(67, (2, count, 4), generator=torch.manual_seed(count)) for count in batch_sizes]
    loss = nn.CrossEntropyLoss(reduction="none")
    wanted = []
    optimizer = torch.optim.AdamW(dense.parameters(), 0.01, eps=1e-3)
    for x, y in batches:
        mean = loss(dense(x).mT, y).mean()
        mean.backward()
        wanted += [mean.item(), nn.utils.clip_grad_norm_(dense.parameters(), 0.1).item()]
        optimizer.step()
        optimizer.zero_grad()
    with mw.start(plan) as run:
        model = mw.prepare(model, plan)
        found = []
        with torch.no_grad():
            model(run.shard_batch(batches[0][0]))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, **options)
        for batch in batches:
            x, y = run.shard_batch(tuple(batch))
            mean = run.mean(loss(model(x).mT, y))
            mean.backward()
            found += [mean.item(), run.clip_gradients(model, 0.1).item()]
            optimizer.step()
            optimizer.zero_grad()
        assert_close(found, wanted, 1e-5)
        assert min(wanted[1::2]) > 0.1
        assert_same(model.state_dict(), dense.state_dict())
        return model, optimizer


def local_fraction(tensors):
    matrices = [x for x in tensors if x.ndim == 2]
    shards = [x.to_local() if hasattr(x, "to_local") else x for x in matrices]
    return sum(x.numel() for x in shards) / sum(x.numel() for x in matrices)


def case_dp():
    model, _ = check_loop(mw.Plan(mesh="dp:4"))
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


def case_fsdp_with_each_kind_of_stock_optimizer():
    for options in ({}, {"foreach": True}, {"fused": True}):
        assert local_fraction(check_loop(mw.Plan(), **options)[0].parameters()) < 0.28


def case_hybrid_fsdp_and_offload():
    check_loop(mw.Plan(mesh="dp:2,fsdp:2", sharding={"prefetch": 2}))
    check_loop(mw.Plan(mesh="dp:4", sharding={"offload": True}))


def case_zero_shards_the_optimizer():
    for zero in (1, 2):
        optimizer = check_loop(mw.Plan(mesh="dp:4", sharding={"zero": zero}))[1]
        assert local_fraction(state["exp_avg"] for state in optimizer.state.values()) < 0.28


def case_prefetch_is_idle_only_where_nothing_is_gathered():
    plan = mw.Plan(mesh="dp:4", sharding={"prefetch": 2})
    with mw.start(plan), TestCase().assertLogs("meshwright") as logs:
        mw.prepare(Net(), plan)
    messages = [record.getMessage() for record in logs.records]
    assert messages == ["sharding.prefetch has no effect here, with mesh.fsdp = 1."]
    plan = plan.replace({"sharding.zero": 2})
    with mw.start(plan), TestCase().assertNoLogs("meshwright"):
        mw.prepare(Net(), plan)


def case_tp_needs_no_rules():
    model, _ = check_loop(mw.Plan(mesh="fsdp:2,tp:2"), foreach=True)
    assert model.blocks[0].up.weight.to_local().shape == (6, 10)


def case_own_rules():
    rules = [("up", ["mlp", "fsdp"]), ("down", [None, "tp"]), ("embed|head", ["vocab"]), ("norm", ["tp"]), (".*", [])]
    for options in ({}, {"keep_split": ["up", "down"]}, {"min_size": 241}):
        model, _ = check_loop(
            mw.Plan(
                mesh="fsdp:2,tp:2",
                sharding={"rules": [*rules[:2], ("embed|head", [["vocab", "fsdp"]]), *rules[3:]], **options},
            )
        )
        assert hasattr(model.blocks[0].up.weight, "to_local") == ("min_size" not in options)
    check_loop(mw.Plan(mesh="fsdp:2,tp:2", sharding={"rules": [(".*", "auto")]}))
    check_loop(mw.Plan(mesh="tp:2,dp:2", sharding={"rules": rules, "axes": {"vocab": None}}))


def case_plans_that_cannot_work_leave_the_model_alone():
    for mesh, options, words in [
        ("fsdp:4", {"rules": [("up", ["fsdp"])]}, "No partition rule matches blocks.0.down.weight"),
        ("fsdp:4", {"rules": [("embed", []), (".*", ["fsdp"])]}, "are tied"),
        ("fsdp:4", {"min_size": 10**6}, "would shard nothing"),
        ("tp:4", {"rules": [("down", ["tp"]), (".*", [])]}, "does not divide the 10 features of blocks.0.down.weight"),
        ("tp:4", {"rules": [(".*", [])]}, "would split nothing"),
        ("dp:4", {"rules": [(".*", ["dp"])]}, "over dp, but prepare splits"),
        ("ep:4", {}, "needs a mixture of experts"),
        ("fsdp:4", {"zero": 1}, "Set mesh.dp = -1"),
        ("fsdp:4", {"axes": {"mlp": "fsdp"}}, "sharding.axes puts mlp on fsdp"),
    ]:
        model = Net()
        plan = mw.Plan(mesh=mesh, sharding=options)
        with mw.start(plan), refused(words):
            mw.prepare(model, plan)
        assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    with refused("inside `with meshwright.start(plan)`"):
        mw.prepare(Net(), mw.Plan(mesh="tp:2"))
    with mw.start(mw.Plan()), refused("started with the mesh fsdp:4"):
        mw.prepare(Net(), mw.Plan(mesh="tp:2"))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.common, self.even, self.odd, self.never = (nn.Linear(5, 5) for _ in range(4))

    def forward(self, x, odd):
        # The same layer twice under reentrant checkpointing adds to one gradient twice in a pass.
        x = (
            self.common(self.common(x))
            if not self.training
            else checkpoint(self.common, checkpoint(self.common, x, use_reentrant=True), use_reentrant=True)
        )
        return (self.odd if odd else self.even)(x).square().sum(-1)


def case_unused_parameters_and_accumulation():
    x = torch.randn(4, 5, generator=torch.manual_seed(0), requires_grad=True)
    for mesh in ("dp:4", "fsdp:4", "dp:2,fsdp:2"):
        dense, model = model_pair(Branches)
        (3 * torch.stack([dense(row, i % 2) for i, row in enumerate(x)]).mean()).backward()
        plan = mw.Plan(mesh=mesh)
        with mw.start(plan) as run:
            model = mw.prepare(model, plan).train(mesh == "dp:4")
            for more in (False, True, False):
                with run.accumulating(model, more):
                    run.mean(model(run.shard_batch(x), RANK % 2)).backward()
            wanted = gradients(dense) | ({} if mesh == "dp:4" else {"never.weight": torch.zeros(5, 5)})
            assert_same(gradients(model), wanted)


@dataclass
class Pair:
    first: object
    second: object = None


class Quirky(nn.Module):
    """Ordinary PyTorch that sharding could trip over."""

    def __init__(self):
        super().__init__()
        self.stack = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.ReLU(inplace=True))
        self.tables = nn.ModuleList([nn.ModuleDict({"read": nn.Linear(8, 4), "query": nn.Linear(4, 4)})])
        self.read = nn.Linear(4, 4)
        self.query = nn.Parameter(torch.randn(4))
        self.phase = nn.Parameter(torch.randn(4, dtype=torch.cfloat))
        self.register_buffer("shift", torch.randn(1).expand(4))

    def forward(self, x):
        table = self.tables[0]
        x = table["read"](self.stack(x)) / table["read"].out_features + table["query"](self.query) + self.shift
        return Pair(((x @ self.read.weight + self.read.bias) * self.phase).abs())


def case_quirky_modules_and_loops():
    x = torch.randn(8, 3, 4, generator=torch.manual_seed(0))
    for mesh, options in (("dp:4", {}), ("fsdp:4", {}), ("dp:4", {"zero": 2}), ("fsdp:2,tp:2", {})):
        dense, model = model_pair(Quirky)
        start = {name: value.clone() for name, value in dense.state_dict().items()}
        plan = mw.Plan(mesh=mesh, sharding=options)
        with mw.start(plan) as run:
            model = mw.prepare(model, plan)
            own = run.shard_batch(Pair(x)).first
            with torch.inference_mode():
                model(own)
            optimizers = [torch.optim.SGD(each.parameters(), 0.3) for each in (model, dense)]
            for _ in range(2):
                run.mean(model(own).first).backward()
                dense(x).first.mean().backward()
                model(own)  # For a log, with no backward pass.
                assert_close(run.clip_gradients(model, 0.1), nn.utils.clip_grad_norm_(dense.parameters(), 0.1), 1e-5)
                model(own)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            torch.testing.assert_close(sharding.gather(model.state_dict()), dict(dense.state_dict()))
            model.load_state_dict(start)
            torch.testing.assert_close(sharding.gather(model.state_dict()), start)


def case_a_meta_model_is_filled_from_a_state_dict():
    dense = model_pair(Block)[0]
    x = torch.ones(4, 10)
    with torch.device("meta"):
        model = Block()
    plan = mw.Plan(mesh="fsdp:2,tp:2")
    with mw.start(plan) as run:
        model = mw.prepare(model, plan).to_empty(device=run.device)
        model.load_state_dict(dense.state_dict())
        run.mean(model(run.shard_batch(x)).square()).backward()
        dense(x).square().mean().backward()
        for each in (model, dense):
            torch.optim.SGD(each.parameters(), 0.1).step()
        assert_same(model.state_dict(), dense.state_dict())


def case_mistakes_in_the_loop_are_named():
    class Opaque(Block):
        def forward(self, x):
            return SimpleNamespace(y=super().forward(x))

    plan = mw.Plan()
    with mw.start(plan) as run:
        model = mw.prepare(Block(), plan)
        x = torch.ones(2, 10)
        model(x)
        with refused("holds gathered copies"):
            torch.optim.SGD(model.parameters()).step()
        with run.accumulating(model):
            model(x).sum().backward()
        with refused("Pass more=False for the last"):
            run.clip_gradients(model, 1.0)
        with refused("returns a SimpleNamespace"):
            mw.prepare(Opaque(), plan)(x)
        with refused("has sparse set"):
            mw.prepare(nn.Embedding(8, 8, sparse=True), plan)


def case_a_parameter_outside_the_model_must_not_drift_apart():
    plan = mw.Plan()
    with mw.start(plan) as run:
        model = mw.prepare(Block(), plan)
        scale = nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([*model.parameters(), scale], 0.1)
        (scale * model(torch.full((2, 10), float(run.rank)))).square().sum().backward()
        with refused("whose gradients differ between the processes"):
            optimizer.step()
        torch.distributed.all_reduce(scale.grad)
        optimizer.step()
        assert run.broadcast(scale.item()) == scale.item() != 1


def case_dropout_agrees_across_tp():
    model = model_pair(lambda: nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5)))[1]
    plan = mw.Plan(mesh="tp:4")
    with mw.start(plan) as run:
        y = mw.prepare(model, plan)(torch.ones(3, 4)).tolist()
        assert y == run.broadcast(y)


def case_synchronised_batch_norm():
    dense, model = model_pair(lambda: nn.Sequential(nn.Conv1d(3, 4, 1, bias=False), nn.BatchNorm1d(4), nn.Tanh()))
    x = torch.randn(7, 3, 5, generator=torch.manual_seed(0)) + 2
    dense(x).exp().mean().backward()
    plan = mw.Plan(mesh="dp:4", sharding={"sync_batch_norm": True})
    with mw.start(plan) as run:
        model = mw.prepare(model, plan)
        run.mean(model(run.shard_batch(x)).exp()).backward()
        assert_same(gradients(model), gradients(dense), 1e-4)
        assert_same(model.state_dict(), dense.state_dict())


def case_stock_transformer_layers():
    x = torch.randn(4, 6, 8, generator=torch.manual_seed(0))
    dense, model = model_pair(
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), 2)
    )
    (dense(x) * x).mean().backward()
    plan = mw.Plan(mesh="fsdp:2,tp:2")
    with mw.start(plan) as run:
        model = mw.prepare(model, plan)
        x = run.shard_batch(x)
        run.mean(model(x) * x).backward()
        assert_same(gradients(model), gradients(dense), 1e-4)


def case_attention_across_the_length():
    for method in ("ring", "all_to_all"):
        for arguments in ATTENTIONS:
            results = []
            for plan in (None, mw.Plan(mesh="sp:4", sharding={"sp_method": method})):
                with mw.start(plan or mw.Plan(mesh="tp:4")) as run:
                    *inputs, weights = run.shard_batch(attention_inputs(arguments))
                    output = mw.ops.attention(*(x.requires_grad_() for x in inputs), **run.shard_batch(arguments))
                    results.append([output.detach(), *torch.autograd.grad(output, inputs, weights)])
            for wanted, found in zip(*results, strict=True):
                assert_close(found, wanted.chunk(4, 1)[RANK], 1e-5, 1e-6)


def case_branches_without_segments_or_a_window():
    arguments = {"causal": True, "branch_ids": BRANCHES["branch_ids"], "positions": BRANCHES["positions"]}
    outputs = []
    for mesh in ("tp:4", "sp:4"):
        with mw.start(mw.Plan(mesh=mesh)) as run:
            outputs.append(mw.ops.attention(*run.shard_batch(attention_inputs({})[:3]), **run.shard_batch(arguments)))
    assert_close(outputs[1], outputs[0].chunk(4, 1)[RANK], 1e-5, 1e-6)


def case_the_causal_ring_is_balanced():
    visible = []

    def counting(q, k, v, **arguments):
        visible.append(
            int((torch.arange(k.shape[1]) <= torch.arange(q.shape[1])[:, None] + arguments["q_offset"]).sum())
        )
        return reference(q, k, v, **arguments)

    kernel = Kernel("counting", counting, op="attention", frameworks=("torch",))
    hooks = SimpleNamespace(MESHWRIGHT_API=1, meshwright_kernels=mw.hookimpl(lambda: [kernel]))
    with installed(hooks), mw.start(mw.Plan(mesh="sp:4")) as run:
        mw.ops.attention(*run.shard_batch(attention_inputs({})[:3]), causal=True, implementation="counting")
    assert sum(visible) == 24 * 25 // 2 // 4
    assert min(visible) > 0


def case_sp_refuses_what_it_would_get_wrong():
    plan = mw.Plan(mesh="sp:4")
    with mw.start(plan) as run:
        with refused("mesh.sp = 4 does not divide the length of ids, 10. Use 1, 2, 5 or 10, or a length of 8 or 12."):
            run.shard_batch({"ids": np.zeros((2, 10))})
        with refused("never called meshwright.ops.attention"):
            mw.prepare(Net(), plan)(torch.zeros(2, 3, dtype=torch.long))
        with refused("no mask, bias"):
            mw.ops.attention(*torch.zeros(3, 1, 2, 1, 4), bias=torch.zeros(2, 2))


def case_trees():
    tree = {
        "codes": torch.tensor(PATTERNS),
        "layers": [{"w": torch.arange(67.0 * 6).view(67, 6)}],
        "step": torch.tensor(3),
        "name": "a",
    }
    with mw.start(mw.Plan()):
        mesh = sharding.Mesh("data:-1,model:2")
        sharded = sharding.shard(tree, mesh, [(r"layers\.0\.w", [["data", "model"]]), (".*", "auto")])
        assert sharded["codes"].to_local().shape == (128, 256)
        assert sharded["codes"].to_local().untyped_storage().nbytes() == 2**15
        assert len(sharded["layers"][0]["w"].to_local()) == (16 if RANK == 3 else 17)
        assert sharding.constrain(sharded["codes"], mesh, None, "model").to_local().shape == (256, 256)
        back = sharding.gather(sharded)
    assert back.pop("name") == tree.pop("name")
    torch.testing.assert_close(back, tree, rtol=0, atol=0)


def case_an_outside_strategy_checks_and_works():
    seen = []

    def strategy(job):
        return lambda: seen.append((job.specs["embed.weight"], job.run.size, job.mesh.sizes["fsdp"]))

    hooks = SimpleNamespace(MESHWRIGHT_API=1, meshwright_strategies=mw.hookimpl(lambda: [Strategy("own", strategy)]))
    with installed(hooks), mw.start(mw.Plan()):
        mw.prepare(Net(), mw.Plan())
    assert seen == [((("fsdp",), ()), 4, 4)]


if __name__ == "__main__":
    run_all(globals())
