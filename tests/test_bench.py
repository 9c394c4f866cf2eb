import pytest

import tiny


def test_all_contenders_do_the_same_work(command, tmp_path):
    model = tiny.save(tmp_path / "base", "llama", intermediate_size=128)
    report = command("bench", "finetune", "--model", model, "--seq-len", 64, "--steps", 2, "--json")
    peer, *ours = report["results"]
    assert [result["name"] for result in ours] == ["meshwright, torch", "meshwright, jax"]
    for result in ours:
        assert result["losses"] == pytest.approx(peer["losses"], rel=0.01)
        assert result["speed_ratio"] == result["tokens_per_second"] / peer["tokens_per_second"]
    weights, edges = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 128), 2 * (2 * 128 + 2 * 96 + 3 * 192)
    assert report["flops_per_token"] == 4 * (weights + 64 * tiny.VOCAB) + 6 * 16 * edges + 7 * 2 * 64 * 64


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
