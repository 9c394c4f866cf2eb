"""A run that began under other defaults goes on as it was. The oracle is that run, never stopped."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import tiny
import tiny_hybrids
import tiny_wrappers
from choosing import slow
from commands import assert_same_log, log_of
from families import FAMILIES
from meshwright_layers import Pretrained
from meshwright_train.finetune import checkpoints, job

SETTINGS = {"precision__name": "32-true", "data__seq_len": 128, "data__batch_size": 4, "lora__rank": 2}


@pytest.fixture
def train(command, files, tmp_path):
    def run(out, steps, **settings):
        flags = "--model", tmp_path / "base", "--data", files[0], "--out", tmp_path / out
        return command("train", *flags, train__steps=steps, **SETTINGS, **settings).stderr

    return run


@pytest.mark.parametrize("is_mended", [False, slow(True)])
def test_a_hybrid_that_could_not_be_packed_goes_on_unpacked(train, tmp_path, is_mended):
    tiny_hybrids.save(tmp_path / "base", "lfm2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pretrained, "cannot_pack", lambda _: "it is a hybrid")
        train("whole", 4)
        if is_mended:  # Its digest is of older rules, and of tokens that are not made any more.
            patch.setattr(job.data_digest_key, "__defaults__", (1,))
            patch.setattr(job, "_short_digest", lambda _: "other tokens")
            patch.setattr("meshwright_train.finetune.stored_run.RULES", 1)
        train("stopped", 2)
    for steps in (3, 4):
        assert "began with a row for each document" in train("stopped", steps)
    assert_same_log(log_of(tmp_path / "stopped"), log_of(tmp_path / "whole"))


@pytest.mark.slow
def test_fused_experts_stay_as_they_were_in_a_run_that_had_no_key_for_them(train, tmp_path):
    tiny.save(tmp_path / "base", "gpt_oss", num_local_experts=4, num_experts_per_tok=2, intermediate_size=64)
    former = {"quant__name": "nf4", "lora__fused_experts": "false", "quant__fused_experts": "false"}
    train("whole", 4, **former)

    def without_the_keys(plan):
        return {key: value for key, value in checkpoints.plan_identity(plan).items() if "fused_experts" not in key}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("meshwright_train.finetune.commands.train.plan_identity", without_the_keys)
        train("stopped", 2, **former)
    train("stopped", 4, quant__name="nf4")
    assert_same_log(log_of(tmp_path / "stopped"), log_of(tmp_path / "whole"))


def test_an_adapter_with_the_text_models_keys_is_exported_with_the_wrappers(train, command, tmp_path):
    base = FAMILIES["qwen3_5"].save(tmp_path / "base")
    assert "keys, which vLLM passes over" in train("run", 2, model__wrapper="false", optimizer__lr=0.05)
    assert "vLLM" not in command("export", tmp_path / "run/model", "--to", "adapter", "--out", tmp_path / "new").stderr

    text = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "run/model"
    )
    wrapper = peft.PeftModel.from_pretrained(tiny_wrappers.stock(base), tmp_path / "new")
    assert (
        load_file(tmp_path / "new/adapter_model.safetensors").keys() == peft.get_peft_model_state_dict(wrapper).keys()
    )
    input_ids = torch.arange(4, 24)[None]
    torch.testing.assert_close(wrapper(input_ids=input_ids).logits, text(input_ids=input_ids).logits, rtol=0, atol=1e-4)
