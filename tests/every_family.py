"""`prepare`, loading and saving, on every family of transformers that can be made tiny by rule.

It is not part of the default run: `nox -s families`.
"""

import peft
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import meshwright as mw
import sharded
import tiny
from meshwright.modules import linear_sites
from meshwright.testing import assert_close
from meshwright_layers import Pretrained
from meshwright_layers.models.torch.experts import fuse_state
from oracles import stock

# Windows are longer than the probes' rows, and shorter than the test's.
SIZES = {
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "window_size", "index_topk"], 20),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "linear_num_value_heads"], 4),
    **dict.fromkeys(["num_experts_per_tok", "linear_num_key_heads"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"], 32),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_d_head"], 16),
    **dict.fromkeys(["rotary_dim", "mamba_n_heads", "mamba_chunk_size", "mamba_d_state"], 8),
    **dict.fromkeys(["ffn_dim", "word_embed_proj_dim"], 64),
}
INPUT_IDS, SEGMENT_IDS, _ = map(torch.asarray, tiny.packed_rows())


def saved_tiny(family, folder):
    """Skips a family only where stock transformers cannot run, save and load the shrunken config."""
    for changes in ({"num_hidden_layers": 4}, {"num_hidden_layers": 4, "num_key_value_heads": 4}, {"pad_token_id": 1}):
        try:
            default = transformers.CONFIG_MAPPING[family]()
            changes = {key: size for key, size in SIZES.items() if getattr(default, key, None) is not None} | changes
            with torch.device("meta"):
                size = transformers.AutoModelForCausalLM.from_config(tiny.config(family, **changes)).num_parameters()
            if size < 3e7:
                tiny.torch_model(family, **changes).save_pretrained(folder)
                stock(folder)(input_ids=INPUT_IDS, use_cache=False).logits.sum().backward()
                return stock(folder)
        except Exception:
            continue
    pytest.skip("no tiny config found")


def summed_loss(model, segment_ids):
    documents = [
        ids[segments == n]
        for ids, segments in zip(INPUT_IDS, segment_ids, strict=True)
        for n in range(1, segments.max() + 1)
    ]
    logits = [model(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids in documents]
    return torch.nn.functional.cross_entropy(
        torch.cat(logits), torch.cat([ids[1:] for ids in documents]), reduction="sum"
    )


def gradient(model):
    found = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    if not any("lora_A" in name for name in found):
        fuse_state(model, found)
    return torch.cat([found[name].flatten() for name in sorted(found)])


@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_it_trains_as_in_transformers_or_is_refused_as_no_causal_model(family, tmp_path):
    theirs = saved_tiny(family, tmp_path / "in")
    plan = mw.Plan(model={"name": tmp_path / "in"}, precision={"name": "32-true"})
    try:
        pretrained = Pretrained(plan)
        ours = pretrained.load().eval()
    except mw.UsageError as error:
        if "causal language model" not in str(error):
            raise
        changed = theirs(input_ids=INPUT_IDS.index_fill(1, torch.tensor(39), 9), use_cache=False).logits[:, :39]
        assert theirs.config.is_encoder_decoder or not torch.equal(
            changed, theirs(input_ids=INPUT_IDS, use_cache=False).logits[:, :39]
        )
        return
    frozen = {name for name, parameter in ours.named_parameters() if not parameter.requires_grad}
    for name, parameter in theirs.named_parameters():
        parameter.requires_grad_(name not in frozen)  # from_pretrained unfreezes fixed position tables.
    segment_ids = torch.ones_like(SEGMENT_IDS) if pretrained.cannot_pack() else SEGMENT_IDS
    follows = (segment_ids.roll(-1, 1) == segment_ids) & (segment_ids != 0) & (torch.arange(40) < 39)
    call = {
        "input_ids": INPUT_IDS,
        "segment_ids": segment_ids,
        "targets": INPUT_IDS.roll(-1, 1).masked_fill(~follows, -100),
    }
    got, wanted = ours(**call).sum(), summed_loss(theirs, segment_ids)
    (got + wanted).backward()
    assert got.item() == pytest.approx(wanted.item(), rel=1e-5)
    assert_close(gradient(ours), gradient(theirs), 1e-3)
    pretrained.save(tmp_path / "out")
    assert summed_loss(stock(tmp_path / "out"), segment_ids) == wanted

    if hasattr(ours, "state_map"):  # Its experts get adapters, which stock PEFT must fuse.
        experts = [piece.name.removesuffix(".weight") for piece in ours.state_map().pieces if piece.at]
        adapted = sharded.load(plan.replace({"lora.targets": experts} if experts else {"lora": {}}))
        layouts = [site.layout for site in linear_sites(adapted.model)]
        assert any(layout.grouped and "lora_A.weight" in layout.parameters for layout in layouts)
        adapted.save(tmp_path / "adapter")
        again = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")
        assert_close(
            *(model(input_ids=INPUT_IDS, use_cache=False).logits.detach() for model in (again, adapted.model)), 1e-4
        )

    qlora = Pretrained(
        plan.replace({"quant": {}, "lora": {}, "precision.name": "bf16-mixed", "model.remat": "full"})
    ).load()
    qlora.train()(**call).sum().backward()
    assert 0 < gradient(qlora).norm() < torch.inf
