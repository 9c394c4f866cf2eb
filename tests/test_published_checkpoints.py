"""Checkpoints in the published quantized formats. `published` says which library writes each, and which reads it."""

import json
import math
import shutil
from functools import partial
from importlib.util import find_spec

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import meshwright as mw
import published
import tiny
from choosing import slow
from commands import log_of
from meshwright.modules import linear_sites
from meshwright_layers import Pretrained
from meshwright_layers.hf.files.tensors import TensorFiles
from oracles import loss_on, stock

KEYS = {"precision__name": "32-true", "data__seq_len": 64}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SIZES = {
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 6},
    "phi3": {"pad_token_id": 1},
    "qwen3_moe": EXPERTS,
    "qwen3_5_moe_text": EXPERTS
    | {"shared_expert_intermediate_size": 32, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}


def gptq(pack=published.pack_gptq, dense=(), **changes):
    return partial(published.grouped_integers, pack=pack, config=GPTQ | changes, dense=dense)


def awq(pack=published.pack_awq, dense=(), **changes):
    return partial(published.grouped_integers, pack=pack, config=AWQ | changes, dense=dense)


def fp8(**options):
    return partial(published.fp8, **options)


def compressed(*schemes, **options):
    return lambda folder: published.compressed_tensors(folder, *schemes, **options)


def weights(strategy="group", **arguments):
    sizes = {"group_size": 32} if strategy == "group" else {}
    return {"weights": {"strategy": strategy, **sizes, **arguments}}


def save(folder, write, family="llama", **changes):
    return write(published.save_dense(folder, family, **SIZES.get(family, {}) | changes))


def opened(folder, framework="torch", **sections):
    return Pretrained(mw.Plan(model={"name": folder}, framework=framework, precision={"name": "32-true"}, **sections))


def formats_of(model):
    """By each layer's name, its format, or None."""
    return {
        name: site.layout.quantizer and site.layout.quantizer.name
        for site in linear_sites(model)
        for name in site.names
    }


def assert_same_logits(pretrained, wanted):
    ids = np.random.default_rng(0).integers(4, tiny.VOCAB, (2, 12))
    model = pretrained.load()
    with torch.no_grad():
        expected = wanted.eval()(input_ids=torch.tensor(ids)).logits
        logits = model(torch.tensor(ids) if pretrained.framework == "torch" else ids)
    np.testing.assert_allclose(getattr(logits, "logits", logits), expected, atol=1e-4 * float(expected.abs().max()))


def assert_same_weights(pretrained, wanted, folder, dtype=torch.float32):
    """The export reads each weight as loading does. `dtype` is that to which the other library rounds its own."""
    pretrained.load()
    pretrained.export_merged(folder)
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    exported, report = published.read_by_transformers(folder, output_loading_info=True)
    assert not any(report.values())
    expected = wanted.state_dict()
    for name, value in exported.state_dict().items():
        assert torch.equal(value.to(dtype), expected[name].to(dtype)), name
    return exported


def needs(library):
    return [pytest.mark.slow, pytest.mark.skipif(not find_spec(library), reason=f"{library} is not installed")]


BY_AUTO_GPTQ = published.pack_by_auto_gptq
FORMATS = [
    pytest.param(fp8(block=(16, 32)), "fp8", 32, id="fp8-blocks"),
    slow(fp8(block=None), "fp8", None, id="fp8-tensor"),
    slow(fp8(scale_fmt="ue8m0"), "fp8", 32, id="fp8-ue8m0"),
    pytest.param(gptq(), "int4-zp", 32, id="gptq"),
    pytest.param(gptq(bits=8, desc_act=True, checkpoint_format="gptq_v2"), "int8-actorder", 32, id="gptq-v2-8-order"),
    slow(gptq(bits=3, group_size=-1), "int4-zp", 32, id="gptq-3-rows"),
    slow(gptq(group_size=64), "int4-zp", 64, id="gptq-last-group-not-full"),
    pytest.param(awq(), "int4-zp", 32, id="awq"),
    pytest.param(compressed(weights(num_bits=4, symmetric=False)), "int4-zp", 32, id="ct-pack-asymmetric"),
    slow(compressed(weights(num_bits=4)), "int4-zp", 32, id="ct-pack"),
    slow(compressed(weights("channel", num_bits=4, symmetric=False)), "int4-zp", 32, id="ct-pack-channel"),
    slow(compressed(weights("tensor", num_bits=4, symmetric=False)), "int4-zp", 32, id="ct-pack-tensor"),
    slow(compressed(weights(num_bits=3, symmetric=False)), "int4-zp", 32, id="ct-pack-3"),
    slow(compressed(weights(num_bits=6, symmetric=False)), "int8-zp", 32, id="ct-pack-6"),
    slow(compressed(weights(num_bits=8)), "int8", 32, id="ct-pack-8"),
    slow(compressed("W8A8"), "int8", None, id="ct-int"),
    slow(compressed(weights("channel", symmetric=False) | {"format": "int-quantized"}), "int8-zp", 32, id="ct-int-zp"),
    slow(compressed("FP8"), "fp8", None, id="ct-float-tensor"),
    slow(compressed("FP8_DYNAMIC", kv_cache_scheme={"type": "float"}), "fp8", None, id="ct-float-channel"),
    slow(compressed(weights("block", type="float", block_structure=[24, 40])), "fp8", 40, id="ct-float-blocks"),
    pytest.param(compressed("NVFP4"), "nvfp4", 16, id="ct-nvfp4"),
    slow(compressed("MXFP4A16"), "mxfp4", 32, id="ct-mxfp4"),
    slow(compressed("MXFP8A16"), "fp8", 32, id="ct-mxfp8"),
    *(
        pytest.param(
            gptq(BY_AUTO_GPTQ, bits=bits, desc_act=order),
            name,
            32,
            id=f"AutoGPTQ-{bits}-{order}",
            marks=needs("auto_gptq"),
        )
        for bits, order, name in [
            (2, False, "int4-zp"),
            (3, True, "int4-actorder"),
            (4, False, "int4-zp"),
            (4, True, "int4-actorder"),
            (8, False, "int8-zp"),
        ]
    ),
    pytest.param(awq(published.pack_by_autoawq), "int4-zp", 32, id="AutoAWQ", marks=needs("awq")),
]


@pytest.mark.parametrize(("write", "name", "block_size"), FORMATS)
def test_the_codes_are_kept_and_stand_for_the_same_weights(tmp_path, write, name, block_size):
    wanted = save(tmp_path / "base", write)
    pretrained = opened(tmp_path / "base", kernels={"swap": False})
    assert (pretrained.plan.quant.name, pretrained.plan.quant.block_size) == (name, block_size)
    assert list(formats_of(pretrained.model).values()) == [name] * 14 + [None]
    # compressed-tensors reads 4-bit floats in bf16.
    dtype = torch.bfloat16 if name == "nvfp4" else torch.float32
    assert_same_logits(pretrained, assert_same_weights(pretrained, wanted, tmp_path / "merged", dtype))


@pytest.mark.parametrize(
    ("family", "write", "framework"),
    [
        ("gpt_oss", published.mxfp4, "torch"),
        slow("gpt_oss", published.mxfp4, "jax"),
        slow("gpt_oss", fp8(block=(16, 32)), "torch"),
        slow("llama", gptq(desc_act=True), "jax"),
        slow("llama", compressed(weights(num_bits=4, symmetric=False)), "jax"),
        slow("gpt2", gptq(), "torch"),
        slow("gpt2", gptq(), "jax"),
        slow("phi3", awq(), "jax"),
        slow("qwen3_moe", awq(), "torch"),
        slow("qwen3_moe", fp8(), "jax"),
        slow("qwen3_moe", gptq(desc_act=True), "torch"),
        slow("qwen3_5_moe_text", fp8(dense=["in_proj_a", "in_proj_b"]), "torch"),
        slow("qwen3_5_moe_text", fp8(dense=["in_proj_a", "in_proj_b"]), "jax"),
    ],
)
def test_experts_and_other_layouts_keep_their_codes(tmp_path, caplog, family, write, framework):
    wanted = save(tmp_path / "base", write, family)
    pretrained = opened(tmp_path / "base", framework)
    assert_same_logits(pretrained, wanted)
    assert "dequantized" not in caplog.text
    assert all(kind for name, kind in formats_of(pretrained.model).items() if ".experts." in name)
    assert_same_weights(pretrained, wanted, tmp_path / "merged")


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_fused_tensor_keeps_its_codes_in_the_two_layers_that_share_it(tmp_path, caplog, framework):
    wanted = save(tmp_path / "base", fp8(block=(16, 32)), "qwen3_moe", fused=True)
    pretrained = opened(tmp_path / "base", framework)
    assert_same_logits(pretrained, wanted)
    assert "dequantized" not in caplog.text
    assert_same_weights(pretrained, wanted, tmp_path / "merged")


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_wrapper_keeps_its_codes_and_exports_its_tower_dense(tmp_path, framework):
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"model_type": "pixtral", "head_dim": 16, "image_size": 16, "patch_size": 4}
    config = transformers.Mistral3Config(
        vision_config=vision, text_config=tiny.config("mistral"), image_token_index=2, tie_word_embeddings=False
    )
    transformers.Mistral3ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    wanted = awq()(tmp_path / "base")
    assert any("vision_tower" in key and "qweight" in key for key in load_file(tmp_path / "base/model.safetensors"))
    pretrained = opened(tmp_path / "base", framework)
    assert list(formats_of(pretrained.model).values()).count("int4-zp") == 14
    assert_same_logits(pretrained, wanted)
    assert_same_weights(pretrained, wanted, tmp_path / "merged")


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_what_cannot_keep_its_codes_is_dequantized_and_that_is_said(tmp_path, caplog, framework):
    attention = weights("channel", type="float") | {"targets": ["re:.*self_attn.[qkv]_proj"]}
    attention |= {"input_activations": {"type": "float", "strategy": "token", "dynamic": True}}
    mlp = weights(num_bits=4) | {"targets": ["re:.*mlp.*_proj"]}
    write = compressed(attention, mlp, ignore=["model.layers.0.mlp.up_proj"], kv_cache_scheme={"type": "float"})
    wanted = save(tmp_path, write)
    pretrained = opened(tmp_path, framework)
    assert_same_logits(pretrained, wanted)
    formats = formats_of(pretrained.model)
    assert formats["model.layers.1.mlp.down_proj"] == "int4-zp"
    assert formats["model.layers.1.mlp.up_proj"] == ("int4-zp" if framework == "torch" else None)
    assert {formats["model.layers.0.mlp.up_proj"], formats["model.layers.1.self_attn.q_proj"]} == {None}
    assert caplog.text.count("are dequantized, since a model has one format, and most are int4-zp") == 1
    assert caplog.text.count("share a stack or a tensor with dense ones") == (framework == "jax")
    assert caplog.text.count("also quantizes activations and the KV cache") == 1
    assert opened(tmp_path, framework, quant=pretrained.plan.quant).plan == pretrained.plan


@pytest.mark.parametrize("write", [gptq(desc_act=True), slow(awq()), slow(fp8()), slow(compressed("NVFP4A16"))])
def test_a_shard_reads_little_more_than_itself(tmp_path, monkeypatch, write):
    save(tmp_path, write, intermediate_size=256)
    kept = opened(tmp_path, kernels={"swap": False})._checkpoint.kept["model.layers.0.mlp.down_proj.weight"]
    sizes = []
    read = TensorFiles.read
    monkeypatch.setattr(TensorFiles, "read", lambda *arguments: sizes.append((x := read(*arguments)).nbytes) or x)
    for role, shape in kept.part_shapes().items():
        whole = kept.read_part(role, tuple(slice(0, size) for size in shape))
        quarter = tuple(slice(size // 2, 3 * size // 4) for size in shape)
        sizes.clear()
        assert np.array_equal(kept.read_part(role, quarter), whole[quarter])
        assert role != "codes" or sum(sizes) == whole.nbytes / 16
        odd = (slice(3, 13), *quarter[1:])
        assert np.array_equal(kept.read_part(role, odd), whole[odd])


def test_compressed_tensors_in_activation_order(tmp_path):
    """Its library no longer writes `weight_g_idx`, so the columns of one of its files are shuffled."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    wanted = save(tmp_path, compressed(weights(num_bits=4, symmetric=False)), num_hidden_layers=1)
    name = "model.layers.0.mlp.down_proj.weight"
    tensors = load_file(tmp_path / "model.safetensors")
    order = torch.randperm(96)
    levels = unpack_from_int32(tensors[f"{name}_packed"], 4, (64, 96))
    tensors |= {f"{name}_packed": pack_to_int32(levels[:, order], 4), f"{name}_g_idx": (order // 32).int()}
    published.rewrite(tmp_path, tensors, json.loads((tmp_path / "config.json").read_text())["quantization_config"])
    wanted.get_parameter(name).data = wanted.get_parameter(name).data[:, order]
    pretrained = opened(tmp_path, kernels={"swap": False})
    assert list(formats_of(pretrained.model).values()) == ["int4-actorder"] * 7 + [None]
    assert_same_logits(pretrained, wanted)


def test_a_v1_zero_point_of_0_borrows_from_the_next(tmp_path):
    """GPTQModel subtracts 0x11111111 from each word."""

    def pack(levels, zeros, scales, groups, config):
        zeros[::3] = 0
        arrays, dense = published.pack_gptq(levels, zeros, scales, groups, config | {"checkpoint_format": "gptq_v2"})
        return arrays | {"qzeros": arrays["qzeros"] - 0x11111111}, dense

    wanted = save(tmp_path, gptq(pack), num_hidden_layers=1)
    assert_same_logits(opened(tmp_path, kernels={"swap": False}), wanted)


@pytest.mark.parametrize(
    ("family", "write", "frameworks"),
    [
        ("llama", awq(dense=["o_proj"]), ("torch", "torch")),
        slow("llama", gptq(desc_act=True), ("torch", "jax")),
        slow("gpt_oss", published.mxfp4, ("jax", "torch")),
    ],
)
def test_an_adapter_trains_resumes_and_merges(command, files, tmp_path, family, write, frameworks):
    base = tmp_path / "base"
    run = tmp_path / "run"
    dense = save(base, write, family)
    settings = KEYS | {"lora__rank": 4, "optimizer__lr": 0.01, "data__train": files[0], "data__eval": files[1]}
    for steps, framework in zip((2, 3), frameworks, strict=True):
        command("train", "--model", base, "--out", run, "--framework", framework, train__steps=steps, **settings)
    assert [line["step"] for line in log_of(run)] == [1, 2, 3]
    wanted = pytest.approx(log_of(run)[-1]["eval_loss"], rel=1e-4)
    assert json.loads((run / "model/meshwright.json").read_text())["quant"]["name"] == opened(base).plan.quant.name
    assert command("eval", "--model", run / "model", "--data", files[1], "--json", **KEYS)["loss"] == wanted

    rows = command("data", "--model", base, "--data", files[1], "--json", **KEYS)
    assert loss_on(dense, rows) != wanted
    assert loss_on(peft.PeftModel.from_pretrained(dense, run / "model"), rows) == wanted
    command("export", run, "--to", "merged", "--out", tmp_path / "merged")
    assert loss_on(stock(tmp_path / "merged"), rows) == wanted


@pytest.mark.slow
def test_without_lora_or_with_another_format(command, files, tmp_path):
    base = tmp_path / "base"
    dense = tmp_path / "dense"
    save(base, fp8()).save_pretrained(dense, save_original_format=False)
    published.change_config(dense, quantization_config=None)
    tiny.tokenizer().save_pretrained(dense)
    settings = KEYS | {"train__steps": 2, "data__train": files[0], "data__eval": files[1]}

    def train(model, out, **changes):
        result = command("train", "--model", model, "--out", tmp_path / out, **settings, **changes)
        return " ".join(result.stderr.split())

    assert "model.dequantize=true" in train(base, "refused", status=2)
    for label, on_both, on_base, notice in (
        ("full", {}, {"model__dequantize": "true"}, "dequantized, since their layers are dense"),
        ("nf4", {"quant__name": "nf4", "lora__rank": 2}, {}, "rounded again to nf4"),
    ):
        assert train(base, label, **on_both, **on_base).count(notice) == 1
        train(dense, f"{label}-dense", **on_both)
        wanted = pytest.approx(log_of(tmp_path / f"{label}-dense")[-1]["eval_loss"], rel=1e-6)
        assert log_of(tmp_path / label)[-1]["eval_loss"] == wanted
        assert (
            command("eval", "--model", tmp_path / label / "model", "--data", files[1], "--json", **KEYS)["loss"]
            == wanted
        )
    assert "quantization_config" not in json.loads((tmp_path / "full/model/config.json").read_text())

    options = {"generate__max_new_tokens": 8, "generate__temperature": 0, "precision__name": "32-true"}
    texts = [command("generate", "--model", model, "--prompt", "red", **options).stdout for model in (base, dense)]
    assert texts[0] == texts[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nf4-dq", "int4-zp", "mxfp4"])
def test_fused_experts_are_stored_in_our_own_formats(command, files, tmp_path, name):
    base = published.save_dense(tmp_path / "base", "gpt_oss", **SIZES["gpt_oss"])
    command("quantize", "--model", base, "--out", tmp_path / "out", quant__name=name)
    wanted = stock(base)
    for key, parameter in wanted.named_parameters():
        if published.is_projection(key, parameter):
            matrix = parameter.data.mT if ".experts." in key else parameter.data
            matrix.copy_(mw.quantize(matrix, name).dequantize())
    for framework in ("torch", "jax"):
        assert_same_logits(opened(tmp_path / "out", framework), wanted)
    assert_same_logits(opened(base, quant={"name": name}), wanted)
    if name == "int4-zp":
        for framework in ("torch", "jax"):
            assert_same_logits(opened(base, framework, quant={"name": name, "train": True}), wanted)
    formats = formats_of(opened(base, quant={"name": name, "fused_experts": False}).model)
    assert {key for key, kind in formats.items() if kind} == {key for key in formats if "self_attn" in key}


def test_what_cannot_be_read_is_refused_with_the_reason(tmp_path):
    good = tmp_path / "good"
    save(good, gptq(), num_hidden_layers=1)
    layer = "model.layers.0.mlp.up_proj"
    tensors = load_file(good / "model.safetensors")
    online = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}
    ct = {"quant_method": "compressed-tensors", "config_groups": {"a": weights()}, "format": "pack-quantized"}
    as_fp8 = {f"{layer}.weight": torch.zeros(96, 64, dtype=torch.float8_e4m3fn)}
    for config, changes, reason in [
        ({"quant_method": "hqq"}, {}, "quantized by hqq, and only these methods load"),
        (GPTQ | {"checkpoint_format": "marlin"}, {}, "weights in the format marlin"),
        (GPTQ | {"bits": 5}, {}, "bits = 5"),
        (GPTQ | {"rotation": "hadamard"}, {}, "rotate its activations"),
        (AWQ | {"version": "gemv"}, {}, "weights in the format gemv"),
        (AWQ, {"model.layers.0.mlp.act.scales": torch.rand(96)}, "scales an activation function"),
        (AWQ, {}, "qweight has the shape"),
        (ct | {"format": "marlin-24"}, {}, "weights in the format marlin-24"),
        (ct | {"format": "dense"}, {}, "save_compressed=True"),
        (ct | {"transform_config": online}, {}, "rotate its activations"),
        (ct | {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse weights"),
        (ct | {"config_groups": 3}, {}, "quantization_config of .* is damaged"),
        ({"quant_method": "fp8"}, {}, "none of its weights is"),
        ({"quant_method": "fp8"}, as_fp8, "weight_scale_inv' is missing"),
        ({"quant_method": "fp8"}, as_fp8 | {f"{layer}.weight_scale_inv": torch.ones(5, 3)}, "scales fit neither"),
        (None, as_fp8, "as F8_E4M3"),
        (GPTQ, {f"{layer}.qzeros": None}, "qzeros' is missing"),
        (GPTQ, {f"{layer}.g_idx": torch.full((64,), 2).int()}, "names a group that has no scale"),
        (GPTQ, {f"{layer}.scales": torch.full((2, 96), math.inf)}, "scales hold NaN or infinity"),
        (GPTQ, {f"{layer}.bias": torch.ones(96)}, "that layer has no bias"),
    ]:
        shutil.copytree(good, tmp_path / "bad", dirs_exist_ok=True)
        changed = {name: x for name, x in (tensors | changes).items() if x is not None}
        published.rewrite(tmp_path / "bad", changed, config)
        with pytest.raises(mw.UsageError, match=reason):
            opened(tmp_path / "bad", kernels={"swap": False}).load()
