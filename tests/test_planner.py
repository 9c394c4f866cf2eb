"""`meshwright plan`, against what real steps hold and send."""

import json
import re
import subprocess
import sys

import pytest
import transformers

import measuring
import meshwright as mw
import tiny
from choosing import chosen, slow
from meshwright_train.finetune.commands.plan import forecast

pytestmark = pytest.mark.usefixtures("forked_workers")

# Large enough for activations to outweigh the allocator's small change.
SIZES = {
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "vocab_size": 4001,
    "max_position_embeddings": 512,
    "initializer_range": 0.02,
}
LLAMA = SIZES | {"intermediate_size": 768, "num_key_value_heads": 4, "head_dim": 32}
QWEN3_5 = LLAMA | {"num_hidden_layers": 12, "head_dim": 64}
QWEN3_5 |= {f"linear_{key}": 8 for key in ("num_key_heads", "num_value_heads")}
QWEN3_5 |= {f"linear_{key}": 64 for key in ("key_head_dim", "value_head_dim")}
FAMILIES = {
    "llama": LLAMA,
    "mixtral": LLAMA | {"num_local_experts": 4},
    "gpt2": SIZES,
    "qwen3": LLAMA | {"vocab_size": 32001, "num_hidden_layers": 2},
    "qwen3_5_text": QWEN3_5,
    "lfm2": LLAMA | {"layer_types": 3 * ["conv"] + ["full_attention"]},
}
BF16, QLORA, REMAT = {"precision.name": "bf16-mixed"}, {"quant.name": "nf4", "lora.rank": 16}, {"model.remat": "full"}
DORA = {"lora.dora": True}
HEAD = {"lora.targets": "q_proj,lm_head", "data.seq_len": 128}
RUNS = {
    1: [
        ("torch", "llama", {}),
        ("torch", "llama", BF16 | QLORA | REMAT | {"data.micro_batch_size": 3}),
        ("torch", "gpt2", {"lora.rank": 8, "data.seq_len": 256}),
        ("torch", "mixtral", QLORA | {"data.micro_batch_size": 1}),
        ("jax", "llama", {}),
        ("jax", "gpt2", BF16 | QLORA),
        ("torch", "llama", {"model.remat": "dots"}),
        ("torch", "llama", {"model.remat": "dots_no_batch", "lora.rank": 8}),
        ("torch", "llama", {"model.mlp_chunk": 128}),
        ("jax", "llama", {"model.remat": "dots", "lora.rank": 8}),
        ("jax", "llama", {"model.mlp_chunk": 128}),
        ("torch", "qwen3_5_text", {"lora.rank": 8}),
        ("jax", "qwen3_5_text", {"lora.rank": 8}),
        ("torch", "lfm2", {"lora.rank": 8}),
        *((framework, "llama", more) for more in (DORA, DORA | BF16 | QLORA) for framework in ("torch", "jax")),
        *((framework, "qwen3", more) for more in (HEAD, HEAD | DORA | BF16) for framework in ("torch", "jax")),
    ],
    2: [
        ("torch", "llama", {"mesh": "fsdp:2"}),
        ("torch", "llama", {"mesh": "tp:2"} | QLORA),
        ("torch", "llama", {"mesh": "sp:2"}),
        ("torch", "llama", {"mesh": "dp:2", "sharding.zero": 1}),
        ("torch", "mixtral", {"mesh": "ep:2", "data.micro_batch_size": 1}),
        ("jax", "llama", {"mesh": "fsdp:2"} | BF16 | QLORA),
        ("torch", "llama", {"mesh": "pp:2", "data.micro_batch_size": 1, "data.batch_size": 6}),
        ("jax", "llama", {"mesh": "pp:2", "data.batch_size": 4}),
        ("jax", "llama", {"mesh": "pp:2", "data.batch_size": 4} | BF16 | QLORA),
    ],
}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}


@pytest.fixture(scope="module")
def measured(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family, sizes in FAMILIES.items():
        tiny.save(folder / family, family, **sizes)
    base, found = {"precision.name": "32-true", "data.seq_len": 512, "data.micro_batch_size": 2}, {}
    for workers, runs in RUNS.items():
        numbers = [number for size, number in chosen(request, "workers", "number") if size == workers]
        plans = [
            mw.Plan(framework=name, model={"name": folder / model}).replace(base | more)
            for name, model, more in map(runs.__getitem__, numbers)
        ]
        results = mw.launch(measuring.measure_all, mw.Plan(executor={"workers": workers}), plans)[0] if plans else []
        found[workers] = dict(zip(numbers, zip(plans, results, strict=True), strict=True))
    return found


def config_only(folder, sizes):
    transformers.LlamaConfig(
        vocab_size=128256, num_key_value_heads=8, max_position_embeddings=8192, **sizes
    ).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("workers", "number"),
    [
        slow(workers, i, when=(workers, i) not in ((1, 0), (1, 4), (1, 6), (2, 0)))
        for workers, runs in RUNS.items()
        for i in range(len(runs))
    ],
)
def test_state_is_exact_and_the_peak_within_15_percent(measured, workers, number):
    plan, wanted = measured[workers][number]
    if plan.mesh.pp == 1:
        batch_shards = 1 if plan.mesh.tp * plan.mesh.sp > 1 else workers
        plan = plan.replace({"data.batch_size": plan.data.micro_batch_size * batch_shards})
    found = forecast(plan, workers, "cpu")
    memory = found["bytes_per_device"]
    for kind in ("parameters", "gradients", "optimizer"):
        assert memory[kind] == wanted[kind], kind
    assert memory["activations"] + memory["buffers"] == pytest.approx(wanted["peak"], rel=0.15)
    if plan.mesh.pp == 1:  # Otherwise each entry is of the stage that has the most of it.
        assert sum(item["bytes_per_device"] for item in found["parameters"]) == memory["parameters"]
    if "sent" in wanted:
        assert sum(found["traffic_bytes"].values()) == pytest.approx(wanted["sent"], rel=0.15)


@pytest.mark.slow
def test_a_70b_config_on_512_devices_needs_no_weights_and_under_1_gb(tmp_path):
    code = "import sys; from meshwright.cli import main; main(standalone_mode=False)\n"
    code += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], file=sys.stderr)"
    flags = (
        "--devices=512",
        "--hardware=h100",
        "--search",
        "--json",
        "--set=data.batch_size=1024",
        "--set=data.seq_len=4096",
    )
    done = subprocess.run(
        [sys.executable, "-c", code, "plan", "--model", config_only(tmp_path, LLAMA_70B), *flags],
        capture_output=True,
        text=True,
        check=True,
    )
    found = json.loads(done.stdout)
    assert int(re.findall(r"^\d+$", done.stderr, re.MULTILINE)[-1]) * 1024 < 1e9
    assert found["fits"]
    assert found["settings"] == found["candidates"][0]["settings"]
    assert not any("tp:16" in item["settings"]["mesh"] for item in found["candidates"])
    assert (
        sum(item["count"] * item["shape"][0] * (item["shape"][1:] or [1])[0] for item in found["parameters"])
        == 70_553_706_496
    )


def test_the_search_fits_qlora_of_an_8b_model_into_24_gb(command, tmp_path):
    job = "plan", "--model", config_only(tmp_path, LLAMA_8B), "--hardware", "rtx4090"
    settings = {"data__seq_len": 8192, "quant__name": "nf4", "lora__rank": 16}
    assert "It does not fit" in command(*job, **settings).stdout
    advice = command(*job, "--search", **settings).stdout.splitlines()[-1].removeprefix("To use it: ").split()
    found = command(*job, *advice, "--json", **settings)
    assert found["fits"]
    assert found["settings"]["model.remat"] == "full"
    assert 6e9 < found["bytes_per_device"]["total"] < 0.9 * 24e9
    assert "Nothing fits" in command(*job, "--search", data__seq_len=4096).stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--hardware=h10", "Did you mean h100?"),
        ("--hardware=v5e --framework=torch", 'Set framework = "jax"'),
        ("--devices=3 --set=mesh.tp=3", "does not divide this model's 4 attention heads. Use 1 or 2"),
        ("--devices=16 --hardware=h100 --set=mesh.tp=16", "would cross the slow links"),
        ("--devices=4 --set=mesh.sp=4 --set=data.seq_len=10", "mesh.sp = 4 does not divide data.seq_len"),
    ],
)
def test_refuses_what_training_would(command, tmp_path, flags, words):
    tiny.config("llama").save_pretrained(tmp_path)
    assert words in command("plan", "--model", tmp_path, *flags.split(), status=2).stderr
