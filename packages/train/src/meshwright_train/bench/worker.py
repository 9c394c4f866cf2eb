"""One process of the benchmark: the set-up, the peer, or ours on one framework."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import Plan, UsageError
from meshwright.accelerators.host_memory import peak_resident_bytes
from meshwright.arrays import Array
from meshwright_train.bench.needs import read_tokens
from meshwright_train.bench.profiles import by_kernel
from meshwright_train.finetune.allocator import keep_freed_memory
from meshwright_train.finetune.data.rows import IGNORE, Batch

RANK = 16
LR = 2e-4


def _plan(work: dict[str, Any], framework: str) -> Plan:
    data = {"batch_size": work["rows"], "micro_batch_size": work["rows"], "seq_len": work["seq_len"], "shuffle": False}
    model = {"name": work["model"], "remat": "full" if work.get("remat") else "none"}
    quant = {"name": "nf4"} if work["nf4"] else None
    lora = {"rank": RANK} if work["lora"] else None
    return Plan(framework=framework, model=model, quant=quant, lora=lora, data=data)


def _batches(work: dict[str, Any]) -> Iterator[Batch]:
    """A packed row is cut into four documents, at random places."""
    random = np.random.default_rng(0)
    for tokens in np.load(work["tokens"])[..., : work["seq_len"]]:
        rows, length = tokens.shape
        is_first = np.zeros(tokens.shape, bool)
        is_first[:, 0] = True
        if work.get("packed"):
            np.put_along_axis(is_first, random.integers(length, size=(rows, 3)), True, axis=1)
        yield Batch(tokens, np.where(is_first, IGNORE, tokens), is_first.cumsum(axis=1, dtype=np.int32))


def _prepare(work: dict[str, Any]) -> dict[str, Any]:
    """Fetch the model, tokenize, count the arithmetic in a token, and measure the machine."""
    from meshwright.modules import linear_sites
    from meshwright_layers import Pretrained
    from meshwright_layers.nn.documents import lengths_in
    from meshwright_train.bench.torch import describe_machine

    for framework in set(work["frameworks"]) - {"torch"}:
        Pretrained(_plan(work, framework))
    pretrained = Pretrained(_plan(work, "torch"))
    tokens = read_tokens(pretrained.tokenizer, work["data"] and Path(work["data"]), at_least=work["seq_len"])
    np.save(work["tokens"], np.resize(np.array(tokens, np.int32), (work["steps"], work["rows"], work["seq_len"])))
    # A frozen weight takes part in two products, and one that trains in three. Causal attention is
    # half of 2 products forward and 5 backward.
    config = pretrained.config.get_text_config()
    flops = 0.0
    for layout in (site.layout for site in linear_sites(pretrained.load())):
        flops += (4 if work["lora"] else 6) * layout.in_features * layout.out_features
        flops += 6 * RANK * (layout.in_features + layout.out_features) * ("lora_A.weight" in layout.parameters)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    mean_length = float(np.mean([lengths_in(batch.segment_ids) for batch in _batches(work)]))
    flops += 7 * config.num_hidden_layers * config.num_attention_heads * head_dim * mean_length
    return {"flops_per_token": flops, **describe_machine(pretrained.device)}


def _ours(work: dict[str, Any]) -> Callable[[Batch], Array]:
    from meshwright_layers import Pretrained
    from meshwright_train.finetune.engine import Engine

    keep_freed_memory()
    pretrained = Pretrained(_plan(work, work["role"]))
    engine = Engine.create(pretrained.load(), pretrained.plan)
    return lambda batch: engine.apply(engine.accumulate(batch), LR)["loss"]


def _time(work: dict[str, Any]) -> dict[str, Any]:
    half = _half(work)
    step = half.peer(work, RANK, LR) if work["role"] == "peer" else _ours(work)

    losses: list[Array] = []

    def seconds_each(batches: list[Batch]) -> float:
        """As in a run, the host does not wait between the steps."""
        start = time.time()
        losses.extend(map(step, batches))
        half.wait()
        return (time.time() - start) / max(1, len(batches))

    if work.get("load_together"):
        _await_turn(work)
    first, *others = _batches(work)
    seconds = [seconds_each([first])]
    to_first_step = None if work.get("load_together") else time.time() - work["started"]
    _await_turn(work)
    untimed = work["untimed_in_a_turn"]
    timed = work["timed_in_a_turn"]
    for start in range(0, len(others), untimed + timed):
        seconds_each(others[start : start + untimed])
        seconds.append(seconds_each(others[start + untimed : start + untimed + timed]))
        _await_turn(work)
    found = {
        "seconds": seconds,
        "seconds_to_first_step": to_first_step,
        "peak_bytes": half.device_peak() or peak_resident_bytes(),
        "losses": list(map(float, losses)),
    }
    if work.get("profile"):
        found["kernels"] = by_kernel(half.launches(partial(seconds_each, others[-1:])))
    return found


def _time_answers(work: dict[str, Any]) -> dict[str, Any]:
    """From the first token of the answers to their last, eight times."""
    if work["role"] == "peer":
        answer = _half(work).generating_peer(work)
    else:
        from meshwright_layers import Pretrained, stream

        pretrained = Pretrained(_plan(work, work["role"]), trains=False)
        pretrained.load()
        settings = {"max_new_tokens": work["new"], "temperature": 0, "ignore_eos": True, "batch_size": work["rows"]}

        def answer(prompts: Array, tell: Callable[[int], None], /) -> None:
            for delta in stream(pretrained, prompts.tolist(), **settings):
                if delta.index == 0:
                    tell(delta.token)

    if work.get("load_together"):
        _await_turn(work)
    prompts = np.load(work["tokens"])[0]
    seconds = []
    told = list[tuple[int, float]]()
    for _ in range(8):
        told.clear()
        answer(prompts, lambda token: told.append((token, time.perf_counter())))
        seconds.append(told[-1][1] - told[0][1])
        _await_turn(work)
    found = {"seconds": seconds, "tokens": [token for token, _ in told]}
    if work.get("profile"):
        found["kernels"] = by_kernel(_half(work).launches(partial(answer, prompts, lambda token: None)))
    return found


def _half(work: dict[str, Any]) -> Any:
    return import_module(f"{__package__}.{'jax' if work['role'] == 'jax' else 'torch'}")


def _await_turn(work: dict[str, Any]) -> None:
    if work.get("shares_device"):
        _half(work).rest()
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
