"""The benchmark's peer, as its own documentation sets it up, and the machine's product rate."""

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
from meshwright_train.finetune.data.rows import Batch


def peer(work: dict[str, Any], rank: int, lr: float) -> Callable[[Batch], Array]:
    """Its step, which gives the loss without waiting for it. Without adapters the weights stay f32, as ours do."""
    torch.manual_seed(0)
    device = find_device("auto")
    dtype = getattr(torch, work["dtype"])
    model = (_unsloth if work.get("unsloth") else _stock)(work, rank, dtype)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=lr, weight_decay=0, fused=True)
    if work.get("compile"):
        # Liger's loss stays outside the graphs. The blocks then share one, which compiles in a fraction of the time.
        for part in map(model.get_submodule, blocks(model) if work.get("liger") else [""]):
            part.compile()

    def step(batch: Batch) -> Array:
        arrays = {"input_ids": batch.input_ids, "labels": batch.labels}
        if work.get("packed"):  # transformers finds the documents from positions that start again.
            arrays["position_ids"] = positions_in(batch.segment_ids)
        inputs = {name: torch.from_numpy(x).to(device, torch.long) for name, x in arrays.items()}
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = model(**inputs, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _stock(work: dict[str, Any], rank: int, dtype: torch.dtype) -> Any:
    import peft

    model = _pretrained(work, dtype if work["lora"] else torch.float32).train()
    if work.get("liger"):
        _apply_liger(model, only_loss=bool(work.get("compile")))
    if work.get("remat"):
        model.activation_checkpointing_enable()
    if not work["lora"]:
        return model
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora).train()


def _unsloth(work: dict[str, Any], rank: int, dtype: torch.dtype) -> Any:
    """By default it would recompute its blocks, which is slower. It adapts every linear layer of a Llama."""
    fast = import_module("unsloth").FastLanguageModel
    remat = {"use_gradient_checkpointing": "unsloth" if work.get("remat") else False}
    options = {"max_seq_length": work["seq_len"], "dtype": dtype, "load_in_4bit": work["nf4"]}
    model, _ = fast.from_pretrained(work["model"], **options, **remat)
    model = fast.get_peft_model(model, r=rank, lora_alpha=2 * rank, **remat)
    fast.for_training(model, **remat)
    return model


def _apply_liger(model: Any, *, only_loss: bool) -> None:
    """Under torch.compile, Liger's other kernels would keep the compiler from fusing what is around them."""
    others = dict.fromkeys(("rope", "rms_norm", "swiglu", "geglu"), not only_loss)
    import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model, **others)


def generating_peer(work: dict[str, Any]) -> Callable[[Array, Callable[[int], None]], None]:
    """A function that answers rows of prompts, and tells its second argument of each new token of the first row."""
    model = _pretrained(work, getattr(torch, work["dtype"])).eval()

    def answer(prompts: Array, tell: Callable[[int], None]) -> None:
        ids = torch.from_numpy(prompts).to(model.device, torch.long)
        streamer = SimpleNamespace(put=lambda new: None if new.ndim > 1 else tell(int(new[0])), end=lambda: None)
        options = {"max_new_tokens": work["new"], "do_sample": False, "eos_token_id": None, "streamer": streamer}
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)

    return answer


def random_llama(sizes: dict[str, Any]) -> Any:
    import transformers

    stack: Any = transformers
    torch.manual_seed(0)
    with find_device("auto"):
        return stack.AutoModelForCausalLM.from_config(stack.LlamaConfig(**sizes), dtype=torch.bfloat16)


def _pretrained(work: dict[str, Any], dtype: torch.dtype) -> Any:
    import transformers

    stack: Any = transformers
    four = stack.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    options = {"quantization_config": four if work["nf4"] else None, "device_map": {"": find_device("auto")}}
    return stack.AutoModelForCausalLM.from_pretrained(work["model"], dtype=dtype, **options)


def device_peak() -> int | None:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None


def rest() -> None:
    """Leave the device's memory to the contender whose turn it is."""
    torch.cuda.empty_cache()


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def launches(step: Callable[[], Any]) -> list[tuple[str, float]]:
    """The name and the seconds of each kernel that runs on a GPU."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    return [(event.name, event.device_time / 1e6) for event in profile.events() if event.device_type.name == "CUDA"]


def describe_machine(device: torch.device) -> dict[str, Any]:
    """The hardware, the compute dtype, and the best rate of a large product in it."""
    dtype = "bfloat16" if has_bf16(device) else "float32"
    size = 2048 if device.type == "cpu" else 8192
    x = torch.randn(size, size, device=device, dtype=getattr(torch, dtype))
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        float((x @ x.T)[0, 0])
        seconds.append(time.perf_counter() - start)
    threads = torch.get_num_threads()
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{model_name()}, {threads} threads"
    machine = {"dtype": dtype, "hardware": hardware, "threads": threads, "has_gpu": device.type == "cuda"}
    return machine | {"product_rate": 2 * size**3 / min(seconds)}
