"""What runs inside the workers of test_sharding.py: one model and batch under a mesh, and on one device."""

import math
import os
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from unittest import mock

import numpy as np

import meshwright as mw
import tiny
from meshwright.modules import backend_of, linear_sites, named_state
from meshwright.modules.torch.stages import held_by, holders_by_path
from meshwright.runtime.seeds import generator
from meshwright_layers import Pretrained
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_train.finetune.data.batches import PackedSequences
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.engine import Engine
from meshwright_train.step.batches import mean

QUICK_COMPILES = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if version("jax").startswith("0.10."):  # An XLA that no longer knows a flag aborts.
    QUICK_COMPILES += " --xla_cpu_use_fusion_emitters=false --xla_llvm_disable_expensive_passes=true"
# Blocks of 16, so that tp can cut these narrow layers between blocks.
QLORA = {"quant.block_size": 16, "lora.rank": 4}


@dataclass(frozen=True)
class Case:
    model: str
    mesh: str
    qlora: bool = False
    settings: dict = field(default_factory=dict, hash=False)

    def __str__(self):
        settings = [f"{key.rpartition('.')[2]}={value}" for key, value in self.settings.items()]
        return "-".join([self.model, self.mesh, "qlora" if self.qlora else "full", *settings]).replace(" ", "")

    def plan(self, folders, framework):
        base = {"model.name": folders / self.model, "precision.name": "32-true", "data.seq_len": 40}
        base |= {"data.batch_size": 5, "data.micro_batch_size": 2, "mesh": self.mesh}
        return mw.Plan(framework=framework).replace(base | (QLORA if self.qlora else {}) | self.settings)

    def alone(self):
        """The case on one device that it must equal."""
        kept = {key: value for key, value in self.settings.items() if not key.startswith(("sharding.", "model.remat"))}
        return Case(self.model, "dp:1", self.qlora, kept)


def batch(plan, vocab):
    """Packed rows of unequal length, with 3 to 36 targets."""
    rng, lengths = np.random.default_rng(0), [[5, 7, 25], [4], [30], [19, 2, 19], [11, 12]]
    rows = [[Document(rng.integers(0, vocab, n).astype(np.int32), np.arange(n) > 0) for n in row] for row in lengths]
    if plan.model.name.endswith("bloom"):  # It cannot be packed.
        rows = [row[-1:] for row in rows]
    return PackedSequences(rows, plan.data.seq_len, 0, None).batch(range(plan.data.batch_size))


def load(plan, std=0.1):
    """With a random B: a fresh one is zero, and would hide any mistake in A's gradient."""
    pretrained = Pretrained(plan)
    model = pretrained.load()
    backend = backend_of(model)
    for site in (site for site in linear_sites(model) if "lora_B.weight" in site.layout.parameters):
        shape = backend.parameters(model)[site.path_of("lora_B.weight")].value.shape
        layers = [generator(0, name).normal(0, std, math.prod(shape) // len(site.names)) for name in site.names]
        value = np.float32(layers).reshape(shape)
        backend.fill(model, site.path_of("lora_B.weight"), value.__getitem__, pretrained.device)
    return pretrained


def held(value):
    """The bytes of an array on this process's first device."""
    if hasattr(value, "addressable_shards"):
        return value.addressable_shards[0].data.nbytes
    return 0 if value.is_meta else (value.to_local() if hasattr(value, "to_local") else value).nbytes


@contextmanager
def counting_reads():
    """Gives a list of the bytes of each read of a checkpoint."""
    sizes, read = [], TensorFiles.read

    def counted(*arguments):
        sizes.append((value := read(*arguments)).nbytes)
        return value

    with mock.patch.object(TensorFiles, "read", counted):
        yield sizes


def measure(plan):
    """The loss, the global norm, each raw gradient under its checkpoint name, and the loss after a step."""
    with counting_reads() as reads:
        pretrained = load(plan)
    model, backend = pretrained.model, backend_of(pretrained.model)
    vocab = pretrained.config.get_text_config().vocab_size  # A tiny wrapper's last ids stand for images.
    engine, rows = Engine.create(model, pretrained.plan), batch(plan, min(vocab, 240))
    accumulated = engine.accumulate(rows)
    if plan.framework == "torch":
        holders = holders_by_path(model)
        found = {path: held_by(x if x.is_meta else x.grad, holders.get(path)) for path, x in engine.trained.items()}
    else:
        found = accumulated.gradients
    found = {path: backend.to_numpy(value).copy() for path, value in found.items()}
    state = named_state(model)
    names = [name for name, pieces in state.by_name.items() if pieces[0].live in found]
    gradients = {name: state.to_checkpoint(name, lambda path, at: found[path][at]) for name in names}
    codes = {path: held(item.value) for path, item in backend.parameters(model).items() if path.endswith("codes")}
    sizes = {
        "codes": sum(codes.values()),
        "expert_codes": sum(n for path, n in codes.items() if "experts" in path),
        "read": sum(reads),
    }
    loss, norm = map(float, engine.apply(accumulated, 1e-3).values())
    after = float(mean(engine.accumulate(rows).sums["loss"]))
    notes = [note for note in mw.report(model).notes if note.stage == "sharding"]
    return {"loss": loss, "norm": norm, "gradients": gradients, "after": after, "notes": notes} | sizes


def run_cases(plan, folders, cases, devices=1):
    """Each case's measurements, or its error. One group of processes serves all."""
    if plan.framework == "jax":
        os.environ["XLA_FLAGS"] = QUICK_COMPILES
        import jax

        jax.config.update("jax_num_cpu_devices", devices)
    results = []
    for case in cases:
        try:
            with counting_reads() as reads, mw.start(own := case.plan(folders, plan.framework)):
                results.append(measure(own))
        except mw.UsageError as error:
            error.read = sum(reads)
            results.append(error)
        except Exception:
            results.append(RuntimeError(traceback.format_exc()))
    return results


def save_models(folder):
    tiny.save(folder / "llama", "llama", vocab_size=67)
    tiny.save(folder / "qwen3", "qwen3", vocab_size=68, num_key_value_heads=4)
    tiny.save(folder / "mixtral", "mixtral", vocab_size=68, num_local_experts=4, sliding_window=14)
    to_store = mw.Plan(
        model={"name": folder / "mixtral"}, quant={"name": "fp4-dq", "block_size": 16}, framework="torch"
    )
    Pretrained(to_store).save_quantized(folder / "stored")
    # No number of stages divides these depths, but for 7.
    tiny.save(folder / "deep", "llama", vocab_size=68, num_hidden_layers=7)
    tiny.save(folder / "deep_qwen3", "qwen3", vocab_size=67, num_hidden_layers=5)
    tiny.save(folder / "deep_mixtral", "mixtral", num_local_experts=4, num_hidden_layers=4)
    tiny.save(folder / "deep_gemma2", "gemma2", num_hidden_layers=5)
    tiny.save(folder / "six_experts", "mixtral", num_local_experts=6, num_attention_heads=2)
    tiny.save(folder / "lfm2", "lfm2", layer_types=["conv", "full_attention"])
    # Every token goes to expert 0: the stream's first feature is large, and that expert's router reads it.
    one_sided = tiny.torch_model("mixtral", num_local_experts=4, num_experts_per_tok=1)
    one_sided.model.embed_tokens.weight.data[:, 0] = 100
    for layer in one_sided.model.layers:
        layer.mlp.gate.weight.data[0, 0] = 2
    one_sided.save_pretrained(folder / "one_sided")
    for family in ("gpt2", "gemma2", "phi3", "gpt_neox", "stablelm", "qwen2_moe", "bloom"):
        tiny.save(folder / family, family)
    return folder


def failures_of(cases, plan, folder):
    """In a worker: by name, each function's traceback or None. A JAX process has two devices."""
    if plan.framework == "jax":
        os.environ["XLA_FLAGS"] = QUICK_COMPILES
        import jax

        jax.config.update("jax_num_cpu_devices", 2)
    mw.start(plan).close()
    failures = {}
    for name, case in cases.items():
        try:
            failures[name] = case(plan, folder / name)
        except BaseException:
            failures[name] = traceback.format_exc()
    return failures
