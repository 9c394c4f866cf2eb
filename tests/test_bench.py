import math

import pytest

import preferences
import tiny
import tiny_hybrids
from oracles import stock


@pytest.mark.slow
def test_all_contenders_do_the_same_work(command, tmp_path):
    model = tiny.save(tmp_path / "base", "llama", intermediate_size=128)
    # With bf16, the peer would round f32 weights before it quantizes them, and so get other codes.
    stock(model).bfloat16().save_pretrained(model)
    report = command("bench", "finetune", "--model", model, "--seq-len", 64, "--steps", 2, "--take-turns", "--json")
    peer, *ours = report["results"]
    assert [result["name"] for result in ours] == ["meshwright, torch", "meshwright, jax"]
    assert len(peer["losses"]) == 1 + 2 * 2  # Each turn has an untimed step.
    for result in ours:
        assert result["losses"] == pytest.approx(peer["losses"], rel=0.01)
        assert result["speed_ratio"] == result["tokens_per_second"] / peer["tokens_per_second"]
        assert len(result["product_rates"]) == 1 + 2
        by_turn = sorted(theirs / own for theirs, own in zip(peer["seconds"][1:], result["seconds"][1:], strict=True))
        assert result["speed_ratio_range"] == pytest.approx(by_turn)
    weights, edges = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 128), 2 * (2 * 128 + 2 * 96 + 3 * 192)
    assert report["flops_per_token"] == 4 * (weights + 64 * tiny.VOCAB) + 6 * 16 * edges + 7 * 2 * 64 * 64


@pytest.mark.slow
def test_a_hybrid_packs_the_documents_that_its_peers_take_apart(command, tmp_path):
    model = tiny_hybrids.save(tmp_path / "base", "qwen3_5_text")
    data = tiny.write_rows(tmp_path / "chats.jsonl", tiny.chats(40))
    flags = "--model", model, "--data", data, "--documents", "--lora", "--seq-len=150", "--steps=2", "--json"
    padded, one_at_a_time, *ours = command("bench", "finetune", *flags)["results"]
    assert [result["name"] for result in ours] == ["meshwright, torch", "meshwright, jax"]
    assert one_at_a_time["losses"] == pytest.approx(padded["losses"], rel=0.01)
    fastest = max(padded["tokens_per_second"], one_at_a_time["tokens_per_second"])
    for result in ours:
        assert result["tokens"] == padded["tokens"] == one_at_a_time["tokens"]
        assert result["losses"] == pytest.approx(padded["losses"], rel=0.01)
        assert result["speed_ratio"] == result["tokens_per_second"] / fastest


@pytest.mark.slow
def test_all_weights_train_alike_too(command, tmp_path):
    flags = "--model", tiny.save(tmp_path, "llama"), "--seq-len=64", "--steps=2", "--full", "--json"
    peer, *ours = command("bench", "finetune", *flags)["results"]
    assert [result["losses"] for result in ours] == [pytest.approx(peer["losses"], rel=0.01)] * 2


@pytest.mark.slow
def test_the_dpo_contenders_train_on_the_same_pairs(command, tmp_path):
    data = preferences.write(tmp_path / "pairs.jsonl", "dpo", 9)
    flags = "--model", tiny.save(tmp_path / "base", "llama"), "--data", data, "--pairs=7", "--rows=4", "--seq-len=128"
    results = command("bench", "dpo", *flags, "--tuned", "--json")["results"]
    assert [result["pairs"] for result in results] == [7] * 4
    assert [result["mean_loss"] for result in results] == pytest.approx([math.log(2)] * 4, abs=0.03)


@pytest.mark.slow
def test_the_generating_contenders_begin_alike(command, tmp_path):
    flags = "--model", tiny.save(tmp_path, "llama", intermediate_size=128), "--tokens=4", "--json"
    peer, *ours = command("bench", "generate", *flags)["results"]
    assert [result["tokens"][0] for result in ours] == [peer["tokens"][0]] * 2


@pytest.mark.slow
def test_the_predicting_contenders_give_the_same_answers(command, files, tmp_path):
    flags = "--model", tiny.save(tmp_path / "base", "llama"), "--data", files[0], "--prompts=9", "--rows=4", "--tuned"
    results = command("bench", "predict", *flags, "--max-new-tokens=1", "--json")["results"]
    assert [result["same_answers"] for result in results] == [9] * 5


@pytest.mark.slow
def test_the_grpo_contenders_sample_alike_and_only_equal_groups_are_skipped(command, tmp_path):
    data = tiny.write_rows(tmp_path / "sums.jsonl", [{"question": f"{n} + 1?", "answer": "1234567"} for n in range(4)])
    flags = "--model", tiny.save(tmp_path / "base", "llama"), "--data", data, "--rows=2", "--max-new-tokens=6"
    results = command("bench", "grpo", *flags, "--framework=torch", "--every-group", "--json")["results"]
    assert [result["equal_groups"] for result in results] == [1, 1, 0]
    assert [result["answer_length"] for result in results] == pytest.approx([6] * 3, abs=0.5)


@pytest.mark.slow
def test_the_fsdp_contenders_do_the_same_work(command, tmp_path):
    flags = "--model", tiny.save(tmp_path, "llama"), "--seq-len=64", "--steps=2", "--precision=32-true", "--json"
    found = command("bench", "fsdp", *flags)
    ours, theirs = found["losses"].values()
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert ours[-1] < ours[0]
    assert [len(seconds) for seconds in found["seconds"].values()] == [2, 2]


def test_the_checkpoint_contenders_all_get_their_values_back(command, tmp_path):
    found = command(
        "bench", "checkpoint", "--gigabytes=0.001", "--tensors=3", "--rounds=1", "--folder", tmp_path, "--json"
    )
    seconds, peers = found["seconds"], ("torch.distributed.checkpoint", "Orbax")
    assert (len(seconds), list(tmp_path.iterdir())) == (5, [])
    for name, ratios in found["ratios"].items():
        assert ratios["save"] == seconds[name]["save"] / min(seconds[peer]["save"] for peer in peers)


@pytest.mark.slow
def test_the_formats_have_their_peers_size_and_loss(command, tmp_path):
    flags = "--model", tiny.save(tmp_path, "llama", intermediate_size=128), "--rows=2", "--seq-len=64", "--json"
    results = {(row["format"], row["by"]): row for row in command("bench", "formats", *flags)["results"]}
    for name, peer, bits in [("f32", "transformers", 32), ("nf4", "bitsandbytes", 4.5), ("fp4", "bitsandbytes", 4.5)]:
        assert results[name, "meshwright"]["ratio"] == pytest.approx(1, rel=1e-4)
        assert results[name, "meshwright"]["bits_per_weight"] == results[name, peer]["bits_per_weight"] == bits
    assert len({name for name, by in results if not by.startswith("meshwright")}) == 8
    assert all(0.9 < row["ratio"] < 1.1 for (_, by), row in results.items() if by == "meshwright")


@pytest.mark.slow
def test_the_nf4_contenders_all_give_the_same_bytes(command):
    results = command("bench", "quantize", "--rows=8", "--columns=128", "--rounds=1", "--json")["results"]
    assert list(results) == ["bitsandbytes", "numpy", "torch", "jax"]
    assert results["torch"]["time_ratio"] == results["torch"]["seconds"] / results["bitsandbytes"]["seconds"]


@pytest.mark.slow
def test_the_loops_contenders_all_take_their_steps(command):
    found = command("bench", "loop", "--steps=100", "--rounds=1", "--long=100", "--json")
    assert (len(found["microseconds"]), len(found["resident_bytes"])) == (5, 10)


@pytest.mark.slow
def test_the_context_contenders_have_one_loss(command, tmp_path):
    flags = "--model", tiny.save(tmp_path, "llama"), "--seq-len=200", "--json"
    peer, *ours = command("bench", "context", *flags)["results"]
    assert [result["loss"] for result in ours] == pytest.approx([peer["loss"]] * 2, rel=0.01)
    assert ours[1]["memory_ratio"] == ours[1]["peak_bytes"] / peer["peak_bytes"]


@pytest.mark.slow
def test_the_whole_command_and_trl_learn_alike(command, files, tmp_path):
    model = tiny.save(tmp_path / "base", "llama", intermediate_size=128)
    flags = "--model", model, "--data", files[0], "--chats=16", "--held-out=8", "--tuned", "--json"
    peer, *others = command("bench", "sft", *flags)["results"]
    assert [result["held_out_loss"] for result in others] == pytest.approx([peer["held_out_loss"]] * 3, rel=0.02)
    assert all(0 < result["seconds_to_first_step"] < 2 * result["seconds"] for result in others)


def test_precisions_are_timed_beside_the_plain_one(command, tmp_path):
    flags = "--model", tiny.save(tmp_path, "llama"), "--framework=torch", "--layers=1", "--seq-len=16", "--only=nf4"
    _, plain, quantized = command("bench", "precisions", *flags, "--json")["results"]
    assert (plain["name"], quantized["name"], quantized["trains"]) == ("32-true", "nf4", "LoRA")
    assert quantized["torch"]["speed_ratio"] == plain["torch"]["seconds"] / quantized["torch"]["seconds"]
