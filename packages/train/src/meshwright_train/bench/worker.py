"""One process of the benchmark: the set-up, the peer, or ours on one framework."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import Plan, UsageError
from meshwright.arrays import Array
from meshwright_train.allocator import keep_freed_memory, peak_resident_bytes
from meshwright_train.bench.needs import read_tokens

RANK, LR = 16, 2e-4

# A function that trains on (rows, length) token ids and returns the loss, and one that gives the
# accelerator's peak bytes, or None on a CPU.
Contender = tuple[Callable[[Array], float], Callable[[], int | None]]


def _plan(work: dict[str, Any], framework: str) -> Plan:
    data = {"batch_size": work["rows"], "micro_batch_size": work["rows"], "seq_len": work["seq_len"], "shuffle": False}
    model = {"name": work["model"], "remat": "full" if work.get("remat") else "none"}
    quant = {"name": "nf4"} if work["nf4"] else None
    lora = {"rank": RANK} if work["lora"] else None
    return Plan(framework=framework, model=model, quant=quant, lora=lora, data=data)


def _prepare(work: dict[str, Any]) -> dict[str, Any]:
    """Fetch the model, tokenize, count the arithmetic in a token, and measure the machine."""
    from meshwright.modules import linear_sites
    from meshwright_layers import Pretrained
    from meshwright_train.bench.torch import describe_machine

    for framework in set(work["frameworks"]) - {"torch"}:
        Pretrained(_plan(work, framework))
    pretrained = Pretrained(_plan(work, "torch"))
    tokens = read_tokens(pretrained.tokenizer, work["data"] and Path(work["data"]), at_least=work["seq_len"])
    np.save(work["tokens"], np.resize(np.array(tokens, np.int32), (work["steps"], work["rows"], work["seq_len"])))
    # A frozen weight takes part in two products, and one that trains in three. Causal attention is
    # half of 2 products forward and 5 backward.
    config, flops = pretrained.config.get_text_config(), 0.0
    for layout in (site.layout for site in linear_sites(pretrained.load())):
        flops += (4 if work["lora"] else 6) * layout.in_features * layout.out_features
        flops += 6 * RANK * (layout.in_features + layout.out_features) * ("lora_A.weight" in layout.parameters)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    flops += 7 * config.num_hidden_layers * config.num_attention_heads * head_dim * work["seq_len"]
    return {"flops_per_token": flops, **describe_machine(pretrained.device)}


def _ours(work: dict[str, Any]) -> Contender:
    from meshwright_layers import Pretrained
    from meshwright_train.data.rows import IGNORE, Batch
    from meshwright_train.engine import Engine

    keep_freed_memory()
    pretrained = Pretrained(_plan(work, work["role"]))
    engine = Engine.create(pretrained.load(), pretrained.plan)

    def step(tokens: Array) -> float:
        labels = np.pad(tokens[:, 1:], ((0, 0), (1, 0)), constant_values=IGNORE)
        return engine.step(Batch(tokens, labels, np.ones_like(tokens)), LR)[0]

    if work["role"] == "jax":
        return step, lambda: (pretrained.device.memory_stats() or {}).get("peak_bytes_in_use")
    from meshwright_train.bench.torch import device_peak

    return step, lambda: device_peak(pretrained.device)


def _time(work: dict[str, Any]) -> dict[str, Any]:
    if work["role"] == "peer":
        from meshwright_train.bench.torch import peer

        step, device_peak = peer(work, RANK, LR)
    else:
        step, device_peak = _ours(work)
    losses, spans = [], []
    for number, tokens in enumerate(np.load(work["tokens"])[..., : work["seq_len"]]):
        start = time.time()
        losses.append(step(tokens))
        if number % work.get("steps_in_a_turn", 1) == 0:  # Only a turn's last step is timed.
            spans.append((start, time.time()))
            _await_turn(work)
    return {
        "seconds": [end - start for start, end in spans],
        "seconds_to_first_step": spans[0][1] - work["started"],
        "peak_bytes": device_peak() or peak_resident_bytes(),
        "losses": losses,
    }


def _time_answers(work: dict[str, Any]) -> dict[str, Any]:
    """From an answer's first token to its last, eight times."""
    if work["role"] == "peer":
        from meshwright_train.bench.torch import generating_peer

        answer = generating_peer(work)
    else:
        from meshwright_layers import Pretrained, stream

        pretrained = Pretrained(_plan(work, work["role"]), trains=False)

        def answer(prompt: Array, tell: Callable[[int], None], /) -> None:
            for delta in stream(pretrained, [prompt.tolist()], max_new_tokens=work["new"], temperature=0):
                tell(delta.token)

    seconds, told = [], list[tuple[int, float]]()
    for _ in range(8):
        told.clear()
        answer(np.load(work["tokens"])[0, 0], lambda token: told.append((token, time.perf_counter())))
        seconds.append((told[-1][1] - told[0][1]) * (work["new"] - 1) / max(1, len(told) - 1))
        _await_turn(work)
    return {"seconds": seconds, "tokens": [token for token, _ in told]}


def _await_turn(work: dict[str, Any]) -> None:
    os.write(work["channel"], b".")
    if not os.read(work["channel"], 1):
        sys.exit("The benchmark has ended.")


def main(request: str) -> None:
    work = json.loads(request)
    try:
        answer = _prepare(work) if work["role"] == "setup" else _time_answers(work) if "new" in work else _time(work)
    except UsageError as error:
        answer = {"mistake": str(error)}
    Path(work["answer"]).write_text(json.dumps(answer))
