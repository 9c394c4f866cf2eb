"""One process of a benchmark: the set-up, a baseline, or Meshwright on one framework.

Frameworks and models are imported inside the functions, so that a process holds only what its role needs.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np

from meshwright import Plan, UsageError
from meshwright.accelerators.host_memory import peak_resident_bytes
from meshwright.arrays import Array
from meshwright_train.bench import documents
from meshwright_train.bench.dpo import roles as dpo
from meshwright_train.bench.grpo import roles as grpo
from meshwright_train.bench.needs import read_tokens
from meshwright_train.bench.predict import answering
from meshwright_train.bench.processes import BASELINE, GAUGE, SETUP, Config
from meshwright_train.bench.profiles import totals_by_kernel
from meshwright_train.finetune.allocator import keep_freed_memory
from meshwright_train.finetune.data.batches import IGNORE_INDEX, Batch

if TYPE_CHECKING:
    from meshwright_layers import Pretrained

_Role = Callable[[Config], dict[str, Any]]

_LORA_RANK = 16
_LR = 2e-4
_PACKED_DOCUMENTS = 4
_GENERATION_ROUNDS = 8


class Backend(Protocol):
    """What a benchmark asks of a framework's device."""

    def synchronize(self) -> None:
        """Wait until the device has done all its work."""

    def release_memory(self) -> None:
        """Leave the device's memory to the variant whose turn it is."""

    def peak_device_bytes(self) -> int | None:
        """The most memory that the device has held. None on a CPU."""

    def kernel_launches(self, step: Callable[[], Any]) -> Iterable[tuple[str, float]]:
        """The name and the seconds of each kernel that `step` runs on a GPU."""


def backend(role: str) -> Backend:
    """The baselines run in PyTorch."""
    if role == "jax":
        from . import jax

        return jax
    from . import torch

    return torch


def main(config_json: str) -> None:
    """Do what a `Config` says, and write the result to its "result_file"."""
    config = json.loads(config_json)
    try:
        if config["role"] == GAUGE:
            _measure_in_each_turn(config)
        if "pairs" in config:
            result = _run_role(config, dpo.set_up, dpo.train_with_trl, dpo.train_with_meshwright)
        elif "samples" in config:
            result = _run_role(config, grpo.set_up, grpo.train_with_trl, grpo.train_with_meshwright)
        elif "prompts" in config:
            result = _run_role(config, answering.set_up, answering.with_transformers, answering.with_meshwright)
        elif config["role"] == SETUP:
            result = _set_up(config)
        elif "new_tokens" in config:
            result = _time_generation(config)
        else:
            with ExitStack() as settings:
                result = _time_training(config, settings)
    except UsageError as error:
        result = {"usage_error": str(error)}
    Path(config["result_file"]).write_text(json.dumps(result))


def _run_role(config: Config, set_up: _Role, baseline: _Role, ours: _Role) -> dict[str, Any]:
    """For a benchmark that times one whole piece of work in each process."""
    if config["role"] == SETUP:
        return set_up(config)
    result = baseline(config) if config["role"] == BASELINE else ours(config)
    host_bytes = peak_resident_bytes() + result.pop("child_bytes", 0)
    return result | {"peak_bytes": backend(config["role"]).peak_device_bytes() or host_bytes}


def _plan(config: Config, framework: str) -> Plan:
    batch_size = config["rows"]
    return Plan(
        framework=framework,
        model={"name": config["model"], "remat": "full" if config.get("remat") else "none"},
        quant={"name": "nf4"} if config["nf4"] else None,
        lora={"rank": _LORA_RANK} if config["lora"] else None,
        data={"batch_size": batch_size, "micro_batch_size": batch_size, "seq_len": config["seq_len"], "shuffle": False},
    )


def _batches(config: Config) -> Iterator[Batch]:
    """One for each step."""
    return documents.read_batches(config) if config.get("documents") else _batches_of_text(config)


def _batches_of_text(config: Config) -> Iterator[Batch]:
    """A packed sequence is cut into documents at random places."""
    rng = np.random.default_rng(0)
    for tokens in np.load(config["tokens_file"])[..., : config["seq_len"]]:
        batch_size, length = tokens.shape
        starts_document = np.zeros(tokens.shape, bool)
        starts_document[:, 0] = True
        if config.get("packed"):
            cuts = rng.integers(length, size=(batch_size, _PACKED_DOCUMENTS - 1))
            np.put_along_axis(starts_document, cuts, True, axis=1)
        labels = np.where(starts_document, IGNORE_INDEX, tokens)
        yield Batch(tokens, labels, starts_document.cumsum(axis=1, dtype=np.int32))


def _set_up(config: Config) -> dict[str, Any]:
    """Fetch the model, tokenize, count the FLOPs of a token, and describe the machine."""
    from meshwright_layers import Pretrained
    from meshwright_train.bench.torch import describe_machine

    for framework in set(config["frameworks"]) - {"torch"}:
        Pretrained(_plan(config, framework))  # It refuses a model that the framework does not have.
    pretrained = Pretrained(_plan(config, "torch"))
    Pretrained.download(pretrained.plan)
    if config.get("documents"):
        documents.write_batches(config, _plan(config, "torch"))
    else:
        text_file = Path(config["data"]) if config["data"] else None
        tokens = read_tokens(pretrained.tokenizer, text_file, at_least=config["seq_len"])
        shape = (config["steps"], config["rows"], config["seq_len"])
        np.save(config["tokens_file"], np.resize(np.array(tokens, np.int32), shape))
    return {"flops_per_token": _flops_per_token(config, pretrained), **describe_machine(pretrained.device)}


def _flops_per_token(config: Config, pretrained: "Pretrained") -> float:
    """Those of the linear layers and of attention. A hybrid's other layers add a few percent, which are left out."""
    from meshwright.modules import linear_sites, output_head
    from meshwright_layers.nn.documents import lengths_in

    batches = list(_batches(config))
    # Only a target needs the head. In plain text nearly every token is one.
    target_share = 1.0
    if config.get("documents"):
        target_share = sum(batch.target_count for batch in batches) / sum(batch.token_count for batch in batches)
    # A frozen weight takes part in two matmuls, and one that trains in three. Each is 2 FLOPs for a weight.
    flops_per_weight = 4 if config["lora"] else 6
    flops = 0.0
    for site in linear_sites(pretrained.model):
        layout = site.layout
        share = target_share if site.module is output_head(pretrained.model) else 1
        flops += share * flops_per_weight * layout.in_features * layout.out_features
        if "lora_A.weight" in layout.parameters:
            flops += 6 * _LORA_RANK * (layout.in_features + layout.out_features)
    lengths = [lengths_in(batch.segment_ids)[batch.segment_ids != 0] for batch in batches]
    # Causal attention is half of 2 matmuls forward and 5 backward.
    flops += 7 * _query_features(pretrained.config.get_text_config()) * np.concatenate(lengths).mean()
    return float(flops)


def _query_features(model_config: Any) -> int:
    """The width of the queries, summed over the layers that have attention."""
    layer_types = getattr(model_config, "layer_types", None) or ["full_attention"] * model_config.num_hidden_layers
    features = 0
    for index, layer_type in enumerate(layer_types):
        if "attention" in layer_type and layer_type != "linear_attention":
            layer = model_config.per_layer_config[index]
            heads = layer.num_attention_heads
            features += heads * (getattr(layer, "head_dim", None) or layer.hidden_size // heads)
    return features


def _training_step(config: Config, settings: ExitStack) -> Callable[[Batch], Array]:
    """The role's step, which gives the loss without waiting for it. Ours adds a command's own to `settings`."""
    if config["role"] == BASELINE:
        from meshwright_train.bench.torch import baseline_step

        return baseline_step(config, _LORA_RANK, _LR)
    from meshwright_layers import Pretrained
    from meshwright_train.finetune.engine import Engine, global_settings

    plan = _plan(config, config["role"])
    settings.enter_context(global_settings(plan))
    keep_freed_memory(config["role"])
    pretrained = Pretrained(plan)
    engine = Engine.create(pretrained.load(), pretrained.plan)
    return lambda batch: engine.apply(engine.accumulate(batch), _LR)["loss"]


def _time_training(config: Config, settings: ExitStack) -> dict[str, Any]:
    """The seconds and the tokens of the first step, and then of a step in each turn. Padding does not count."""
    device = backend(config["role"])
    step = _training_step(config, settings)
    losses: list[Array] = []

    def mean_step_seconds(batches: list[Batch]) -> float:
        """As in a run, the host does not wait between the steps."""
        start = time.time()
        losses.extend(map(step, batches))
        device.synchronize()
        return (time.time() - start) / max(1, len(batches))

    if config.get("load_together"):
        _end_turn(config)
    first_batch, *later_batches = _batches(config)
    seconds = [mean_step_seconds([first_batch])]
    tokens = [float(first_batch.token_count)]
    seconds_to_first_step = None if config.get("load_together") else time.time() - config["start_time"]
    _end_turn(config)

    untimed = config["untimed_in_a_turn"]
    turn_length = untimed + config["timed_in_a_turn"]
    for start in range(0, len(later_batches), turn_length):
        turn = later_batches[start : start + turn_length]
        mean_step_seconds(turn[:untimed])
        seconds.append(mean_step_seconds(turn[untimed:]))
        tokens.append(statistics.fmean(batch.token_count for batch in turn[untimed:]))
        _end_turn(config)
    result = {
        "seconds": seconds,
        "tokens": tokens,
        "seconds_to_first_step": seconds_to_first_step,
        "peak_bytes": device.peak_device_bytes() or peak_resident_bytes(),
        "losses": list(map(float, losses)),
    }
    if config.get("profile"):
        launches = device.kernel_launches(partial(mean_step_seconds, later_batches[-1:]))
        result["kernels"] = totals_by_kernel(launches)
    return result


def _generate_function(config: Config) -> Callable[[Array, Callable[[int], None]], None]:
    """The role's greedy decoding: a function of prompts, and of a callback for each new token of the first."""
    if config["role"] == BASELINE:
        from meshwright_train.bench.torch import baseline_generate

        return baseline_generate(config)
    from meshwright_layers import Pretrained, stream

    pretrained = Pretrained(_plan(config, config["role"]), trains=False)
    pretrained.load()
    options = {
        "max_new_tokens": config["new_tokens"],
        "temperature": 0,
        "ignore_eos": True,
        "batch_size": config["rows"],
    }

    def generate(prompts: Array, on_token: Callable[[int], None]) -> None:
        """A token of the first row is passed on when all rows have that many, as they do in a padded batch."""
        first_row: list[int] = []
        for count, delta in enumerate(stream(pretrained, prompts.tolist(), **options), 1):
            if delta.index == 0:
                first_row.append(delta.token)
            if count % len(prompts) == 0:
                on_token(first_row[count // len(prompts) - 1])

    return generate


def _time_generation(config: Config) -> dict[str, Any]:
    """The seconds from the answers' first token to their last, in each turn."""
    generate = _generate_function(config)
    if config.get("load_together"):
        _end_turn(config)
    prompts = np.load(config["tokens_file"])[0]
    tokens: list[int] = []
    token_times: list[float] = []

    def record(token: int) -> None:
        token_times.append(time.perf_counter())
        tokens.append(token)

    seconds = []
    for _ in range(_GENERATION_ROUNDS):
        tokens.clear()
        token_times.clear()
        generate(prompts, record)
        seconds.append(token_times[-1] - token_times[0])
        _end_turn(config)
    result: dict[str, Any] = {"seconds": seconds, "tokens": tokens}
    if config.get("profile"):
        launches = backend(config["role"]).kernel_launches(partial(generate, prompts, lambda token: None))
        result["kernels"] = totals_by_kernel(launches)
    return result


def _measure_in_each_turn(config: Config) -> NoReturn:
    from meshwright_train.bench.torch import product_rate

    while True:
        Path(config["result_file"]).write_text(json.dumps({"product_rate": product_rate(config["dtype"])}))
        _end_turn(config)


def _end_turn(config: Config) -> None:
    """Tell the command, and wait until it gives this process its next turn."""
    if config.get("shares_device"):
        backend(config["role"]).release_memory()
    os.write(config["channel"], b".")
    if not os.read(config["channel"], 1):
        sys.exit("The benchmark has ended.")
