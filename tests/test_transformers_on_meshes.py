"""A prepared transformers model's own methods, on two processes."""

import pytest
import torch

import meshwright as mw
import tiny
from meshwright.testing import assert_close
from oracles import stock

pytestmark = pytest.mark.usefixtures("forked_workers")


def test_a_sharded_transformers_model_saves_whole(tmp_path):
    def work(plan):
        with mw.start(plan):
            mw.prepare(
                tiny.torch_model("mixtral", num_local_experts=4, tie_word_embeddings=True), plan
            ).save_pretrained(tmp_path)

    mw.launch(work, mw.Plan(mesh="ep:2", executor={"workers": 2}))
    wanted = tiny.torch_model("mixtral", num_local_experts=4, tie_word_embeddings=True)
    torch.testing.assert_close(stock(tmp_path).state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_a_transformers_models_own_calls_work_on_a_mesh():
    def work(plan):
        ids = torch.randint(4, tiny.VOCAB, (2, 30), generator=torch.manual_seed(0))
        labels = torch.where(torch.arange(30) >= torch.tensor([[27], [1]]), ids, -100)  # 3 and 29 targets.
        dense = tiny.torch_model("mixtral", num_local_experts=4)
        (wanted := dense(input_ids=ids, labels=labels).loss).backward()
        for swap in (True, False):
            with mw.start(plan := plan.replace({"kernels.swap": swap})) as run:
                model = mw.prepare(tiny.torch_model("mixtral", num_local_experts=4), plan)
                (loss := model(**run.shard_batch({"input_ids": ids, "labels": labels})).loss).backward()
                assert_close(loss.detach(), wanted.detach(), 1e-5)
                assert_close(model.lm_head.weight.grad, dense.lm_head.weight.grad, 1e-4)
                options = {"max_new_tokens": 2 + 3 * run.rank, "do_sample": False, "pad_token_id": 1}
                found, alone = (each.eval().generate(run.shard_batch(ids), **options) for each in (model, dense))
                assert torch.equal(found, alone)

    mw.launch(work, mw.Plan(mesh="ep:2", executor={"workers": 2}))
