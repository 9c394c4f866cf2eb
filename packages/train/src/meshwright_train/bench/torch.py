"""The baselines as their own documentation sets them up, the `Backend` for PyTorch, and the peak matmul rate."""

import itertools
import statistics
import time
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from meshwright.accelerators.cpu import model_name
from meshwright.arrays import Array
from meshwright.modules import blocks
from meshwright.modules.torch import find_device, has_bf16
from meshwright_layers.nn.documents import positions_in
from meshwright_train.bench.documents import unpacked
from meshwright_train.bench.processes import Config
from meshwright_train.finetune.data.batches import Batch


def baseline_step(config: Config, lora_rank: int, lr: float) -> Callable[[Batch], Array]:
    """A baseline's training step, which gives the loss without waiting for it.

    Without adapters the weights stay f32, as ours do.
    """
    torch.manual_seed(0)
    device = find_device("auto")
    dtype = getattr(torch, config["dtype"])
    load_model = _unsloth_model if config.get("unsloth") else _transformers_model
    model = load_model(config, lora_rank, dtype)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=lr, weight_decay=0, fused=True)
    if config.get("compile") and config.get("liger"):
        # Liger's loss stays outside the graphs. The blocks then share one, which compiles in a fraction of the time.
        for path in blocks(model):
            model.get_submodule(path).compile()
    elif config.get("compile"):
        model.compile()

    def backward(batch: Batch, **options: Any) -> Any:
        """Padding on the right reaches no target, so it needs no mask, which would only slow the model."""
        arrays = {"input_ids": batch.input_ids, "labels": batch.labels}
        if config.get("packed"):  # transformers finds the documents from positions that start again.
            arrays["position_ids"] = positions_in(batch.segment_ids)
        inputs = {name: torch.from_numpy(array).to(device, torch.long) for name, array in arrays.items()}
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = model(**inputs, use_cache=False, **options).loss
        loss.backward()
        return loss.detach()

    def step(batch: Batch) -> Array:
        if config.get("documents"):
            micro_batches = unpacked(batch, config["form"])
            loss = sum(backward(each, num_items_in_batch=batch.target_count) for each in micro_batches)
        else:
            loss = backward(batch)
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _transformers_model(config: Config, lora_rank: int, dtype: torch.dtype) -> Any:
    import peft

    model = _from_pretrained(config, dtype if config["lora"] else torch.float32).train()
    if config.get("liger"):
        _apply_liger(model, only_loss=bool(config.get("compile")))
    if config.get("remat"):
        model.activation_checkpointing_enable()
    if not config["lora"]:
        return model
    lora = peft.LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora).train()


def _unsloth_model(config: Config, lora_rank: int, dtype: torch.dtype) -> Any:
    """By default it would use gradient checkpointing, which is slower. It adapts every linear layer of a Llama."""
    fast_language_model = import_module("unsloth").FastLanguageModel
    remat = {"use_gradient_checkpointing": "unsloth" if config.get("remat") else False}
    options = {"max_seq_length": config["seq_len"], "dtype": dtype, "load_in_4bit": config["nf4"]}
    model, _ = fast_language_model.from_pretrained(config["model"], **options, **remat)
    model = fast_language_model.get_peft_model(model, r=lora_rank, lora_alpha=2 * lora_rank, **remat)
    fast_language_model.for_training(model, **remat)
    return model


def _apply_liger(model: Any, *, only_loss: bool) -> None:
    """Under torch.compile, Liger's other kernels would keep the compiler from fusing what is around them."""
    other_kernels = dict.fromkeys(("rope", "rms_norm", "swiglu", "geglu"), not only_loss)
    import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model, **other_kernels)


def baseline_generate(config: Config) -> Callable[[Array, Callable[[int], None]], None]:
    """transformers' greedy decoding: a function of prompts, and of a callback for each new token of the first."""
    model = _from_pretrained(config, getattr(torch, config["dtype"])).eval()

    def generate(prompts: Array, on_token: Callable[[int], None]) -> None:
        def put(tokens: torch.Tensor) -> None:
            if tokens.ndim <= 1:  # The streamer is first given the prompts.
                on_token(int(tokens[0]))

        input_ids = torch.from_numpy(prompts).to(model.device, torch.long)
        model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=config["new_tokens"],
            do_sample=False,
            eos_token_id=None,
            streamer=SimpleNamespace(put=put, end=lambda: None),
        )

    return generate


def batched_answers(config: Config, prompts: list[list[int]]) -> dict[str, Any]:
    """transformers' greedy "answers", batched in the config's "form", and the "seconds" that they take."""
    import transformers

    model = _from_pretrained(config | {"nf4": False}, getattr(torch, config["dtype"])).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(config["model"], padding_side="left")
    stop_tokens = config["stop_tokens"]
    tokenizer.pad_token_id = stop_tokens[0]
    options = {"max_new_tokens": config["max_new_tokens"], "do_sample": False, "repetition_penalty": 1.0}
    options |= {"eos_token_id": stop_tokens, "pad_token_id": stop_tokens[0]}
    generate = _continuous_batches if config["form"] == "continuous" else _padded_batches
    start = time.perf_counter()
    all_tokens = generate(model, tokenizer, prompts, options, config)
    seconds = time.perf_counter() - start
    answers = (list(itertools.takewhile(lambda token: token not in stop_tokens, tokens)) for tokens in all_tokens)
    texts = [str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False)) for tokens in answers]
    return {"seconds": seconds, "answers": texts}


def _continuous_batches(
    model: Any, tokenizer: Any, prompts: list[list[int]], options: dict[str, Any], config: Config
) -> list[list[int]]:
    """Its pool is given room for as many rows as the others have. By default it would take most of the memory."""
    import transformers

    page_size = 32
    pages = config["rows"] * -(-(max(map(len, prompts)) + config["max_new_tokens"]) // page_size)
    batching = transformers.ContinuousBatchingConfig(
        page_size=page_size, num_blocks=pages, max_batch_tokens=512, max_requests_per_batch=config["rows"]
    )
    generation = transformers.GenerationConfig(**options)
    results = model.generate_batch(prompts, generation, batching, progress_bar=False)
    by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [by_prompt[tuple(prompt)] for prompt in prompts]


def _padded_batches(
    model: Any, tokenizer: Any, prompts: list[list[int]], options: dict[str, Any], config: Config
) -> list[list[int]]:
    order = list(range(len(prompts)))
    if config["form"] == "sorted":
        order.sort(key=lambda index: len(prompts[index]))
    answers: list[list[int]] = [[] for _ in prompts]
    for first in range(0, len(order), config["rows"]):
        indices = order[first : first + config["rows"]]
        batch = tokenizer.pad({"input_ids": [prompts[index] for index in indices]}, return_tensors="pt")
        sequences = model.generate(**batch.to(model.device), **options)[:, batch["input_ids"].shape[1] :]
        for index, tokens in zip(indices, sequences.tolist(), strict=True):
            answers[index] = tokens
    return answers


def random_model(settings: dict[str, Any]) -> Any:
    """A model with random weights in bf16. `settings` are its config's, with the "model_type"."""
    import transformers

    torch.manual_seed(0)
    with find_device("auto"):
        config = transformers.AutoConfig.for_model(**settings)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _from_pretrained(config: Config, dtype: torch.dtype) -> Any:
    import transformers

    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return transformers.AutoModelForCausalLM.from_pretrained(
        config["model"],
        dtype=dtype,
        quantization_config=nf4 if config["nf4"] else None,
        device_map={"": find_device("auto")},
    )


def peak_device_bytes() -> int | None:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None


def release_memory() -> None:
    torch.cuda.empty_cache()


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def kernel_launches(step: Callable[[], Any]) -> list[tuple[str, float]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    return [(event.name, event.device_time / 1e6) for event in profile.events() if event.device_type.name == "CUDA"]


def describe_machine(device: torch.device) -> dict[str, Any]:
    """The hardware, and the compute dtype."""
    threads = torch.get_num_threads()
    has_gpu = device.type == "cuda"
    return {
        "dtype": "bfloat16" if has_bf16(device) else "float32",
        "hardware": torch.cuda.get_device_name(device) if has_gpu else f"{model_name()}, {threads} threads",
        "threads": threads,
        "has_gpu": has_gpu,
    }


def product_rate(dtype: str) -> float:
    """The FLOP/s of a large matmul at this moment."""
    device = find_device("auto")
    size = 2048 if device.type == "cpu" else 8192
    x = torch.randn(size, size, device=device, dtype=getattr(torch, dtype))
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        float((x @ x.T)[0, 0])  # Reading an element waits for the device.
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / statistics.median(seconds)
