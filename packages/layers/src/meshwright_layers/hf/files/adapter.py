"""Adapters in PEFT's format, with `meshwright.json` beside them to say how the base was quantized."""

import json
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.errors import listing
from meshwright.interfaces import Quantizer
from meshwright.modules import LinearSite, Module, backend_of, linear_sites, named_state, submodule
from meshwright_layers.hf.files.adapter_tensors import PREFIX, ROWS_KEY, AdapterTensors
from meshwright_layers.hf.files.record import RECORD, read_record, write_record
from meshwright_layers.hf.files.source import Source, read_json, write_json
from meshwright_layers.hf.files.tensors import TensorFiles, as_finite, write_tensors
from meshwright_layers.hf.gathering import Reader
from meshwright_layers.keys import DESCRIBED, LORA
from meshwright_layers.options import LoraOptions
from meshwright_layers.transforms.lora import A, B, tied_names
from meshwright_layers.transforms.lora.tokens import row_paths

_CONFIG = "adapter_config.json"
_TENSORS = "adapter_model.safetensors"
# Keys of PEFT's config that we read, or that do not change what a saved adapter computes. Any
# other that is set stands for a variant, such as DoRA, that we would get wrong.
_UNDERSTOOD = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "lora_dropout"),
    *("use_rslora", "target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "inference_mode", "auto_mapping", "peft_version", "megatron_core", "qalora_group_size"),
    *("ensure_weight_tying", "trainable_token_indices"),
}
# In an adapter of ours, these only tell PEFT how to fuse the experts.
_FOR_EXPERTS = {"target_parameters", "rank_pattern", "alpha_pattern"}
_HARMLESS_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "orthogonal")}


@dataclass(frozen=True)
class Adapter:
    """A saved adapter, and the sections of a plan under which a model can take it."""

    source: Source
    base: str
    revision: str
    lora: dict[str, Any]
    quant: dict[str, Any] | None
    tensors: AdapterTensors
    base_fingerprint: str | None
    #: How its plan changed the base's config and tokens.
    changes: dict[str, Any]

    @classmethod
    def find(cls, source: Source) -> "Adapter | None":
        """The adapter in these files, which must name a base that can be found. None if they hold no adapter."""
        if (adapter := cls.read(source)) is None:
            return None
        if not adapter.base:
            raise UsageError(f"{source.folder / _CONFIG} names no base model. Set its base_model_name_or_path.")
        base = str(Path(adapter.base).resolve()) if Path(adapter.base).is_dir() else adapter.base
        if Path(base).is_absolute() and not Path(base).is_dir():
            raise UsageError(f"The adapter's base {base} is gone. Put its new place into {source.folder / _CONFIG}.")
        return replace(adapter, base=base)

    @classmethod
    def read(cls, source: Source) -> "Adapter | None":
        """As `find`, for a base that is at hand."""
        if not (source.folder / _CONFIG).is_file():
            return None
        config = read_json(source.folder / _CONFIG)
        record = read_record(source)
        known = _UNDERSTOOD | (_FOR_EXPERTS if record else set())
        odd = [k for k, v in config.items() if v and k not in known and v not in _HARMLESS_VALUES.get(k, ())]
        if config.get("peft_type") != "LORA" or odd:
            what = listing(odd) if config.get("peft_type") == "LORA" else config.get("peft_type")
            raise UsageError(
                f"The adapter {source.name} uses {what}, and only plain LoRA loads here. Merge it with PEFT."
            )
        if (path := source.fetch(_TENSORS)) is None:
            raise UsageError(f"The adapter {source.name} has no {_TENSORS}. Save it again as safetensors.")
        tensors = AdapterTensors(path, config.get("trainable_token_indices"))
        names = list(tensors.shapes)
        if odd := [name for name in names if ".base_layer." in name or ".lora_embedding_" in name]:
            raise UsageError(
                f"The adapter {source.name} changes embeddings ({odd[0]}), which does not load here. "
                "Merge it with PEFT."
            )
        lora = {
            "rank": config.get("r", 8),
            "alpha": config.get("lora_alpha", 8),
            "rank_stabilized": bool(config.get("use_rslora")),
            "dropout": record.get("dropout", config.get("lora_dropout") or 0.0),
            # A model that is itself one linear layer has no name for it.
            "targets": None if A in names else [name.removesuffix(f".{A}") for name in names if name.endswith(f".{A}")],
            "train_modules": sorted({name.rpartition(".")[0] for name in names if not name.endswith((A, B))}),
            "train_tokens": [token for tokens in tensors.tokens.values() for token in tokens],
        }
        if not any(name.endswith(A) for name in names):
            raise UsageError(f"The adapter {source.name} has no LoRA tensors, only: {listing(names)}.")
        return cls(
            source,
            str(config.get("base_model_name_or_path") or ""),
            config.get("revision") or "main",
            lora,
            record.get("quant"),
            tensors,
            record.get("base_fingerprint"),
            record.get("model") or {},
        )

    def lora_section(self, asked: LoraOptions | None) -> dict[str, Any]:
        """A plan may repeat what the adapter says, choose its dropout and train more tokens, but not contradict it."""
        if asked is None:
            return self.lora
        for key in asked.model_fields_set - {"dropout", "train_tokens"}:
            if not _agrees(key, value := getattr(asked, key), self.lora[key]):
                raise UsageError(
                    f"{self.source.name} is an adapter, and lora.{key} = {value} is not what it was made with. Remove "
                    "the key to go on training it, or export it as a merged model to put a new adapter on top."
                )
        chosen = {"dropout": asked.dropout} if "dropout" in asked.model_fields_set else {}
        return self.lora | chosen | {"train_tokens": [*self.lora["train_tokens"], *asked.train_tokens]}

    def resized(self, tables: dict[str, int]) -> "Adapter":
        """With the change of vocabulary that its whole tables show. `tables` has the model's, and their rows."""
        for name, rows in tables.items():
            if (saved := self.tensors.shapes.get(f"{name}.weight", (rows,))[0]) != rows:
                config = self.changes.get("config", {}) | {"vocab_size": saved}
                return replace(self, changes={"config": config, "new_ids": list(range(rows, saved))})
        return self

    def check_names(self, model: Module) -> None:
        """Every tensor must belong to a module of this model, which has no adapter yet."""
        known = {name.rpartition(".")[0] for name in (*named_state(model).by_name, *tied_names(model))}
        strays = [name for name in self.tensors.shapes if _module_of(name) not in known]
        if strays := strays + [table for table in self.tensors.tokens if table not in known]:
            raise UsageError(
                f"These tensors of the adapter {self.source.name} match nothing in {self.base or 'this model'}: "
                f"{listing(strays)}. It was made for another model; check base_model_name_or_path."
            )

    def check_base(self, files: TensorFiles) -> None:
        if self.base_fingerprint and self.base_fingerprint != files.fingerprint():
            raise UsageError(
                f"The weights in {self.base} have changed since the adapter {self.source.name} was trained. "
                f"Restore them, or to use these, remove base_fingerprint from its {RECORD}."
            )

    def load_into(self, model: Module, device: Any) -> None:
        """Fill what trains. A row of `lora.train_tokens` that the adapter lacks stays as it is."""
        backend = backend_of(model)
        names = _trained_names(model)
        state = named_state(model)
        parameters = backend.parameters(model)
        if odd := sorted(names.keys() ^ self.tensors.shapes.keys()):
            raise UsageError(
                f"The adapter {self.source.name} and its base {self.base} do not agree on: {listing(odd)}. "
                "If these are tied weights, the adapter unties them: merge it with PEFT."
            )
        first: dict[tuple[int, tuple[int, ...]], str] = {}
        for name, (path, at) in names.items():
            twin = first.setdefault((parameters[path].identity, at), name)
            if twin != name and not np.array_equal(self.tensors.read(twin), self.tensors.read(name)):
                raise UsageError(f"The adapter {self.source.name} unties {twin} and {name}. Merge it with PEFT.")
        values = {path: state.to_live(path, self.tensors.read) for path in {path for path, _ in names.values()}}
        for path, value in values.items():
            if value.shape != (wanted := tuple(parameters[path].value.shape)):
                name = state.by_live[path][0].name
                raise UsageError(
                    f"In the adapter {self.source.name}, {name} is {value.shape}, not {wanted}. Check its base model."
                )
        for path, value in (values | self._rows_for(model)).items():
            backend.fill(model, path, value.__getitem__, device)

    def _rows_for(self, model: Module) -> dict[str, Any]:
        backend = backend_of(model)
        tokens = LORA.of(model).train_tokens
        paths = {table.name: path for path, table in row_paths(model).items()}
        found = {}
        for table, ids in self.tensors.tokens.items():
            if table not in paths or not set(ids) <= set(tokens):
                raise UsageError(
                    f"The adapter {self.source.name} has rows of {table} that this model does not train apart. Give "
                    "the model the same lora.train_tokens, or if the adapter unties the head, merge it with PEFT."
                )
            rows = backend.to_numpy(backend.parameters(model)[paths[table]].value).astype(np.float32)
            if (saved := self.tensors.rows(table)).shape[1] != rows.shape[1]:
                raise UsageError(f"In the adapter {self.source.name}, {table} has another width. Check its base model.")
            rows[[tokens.index(token) for token in ids]] = saved
            found[paths[table]] = rows
        return found


def write_adapter(
    model: Module,
    quantizer: Quantizer | None,
    folder: Path,
    read: Reader,
    *,
    base: str | None,
    commit: str | None = None,
    fingerprint: str | None = None,
) -> None:
    state = named_state(model)
    names = _trained_names(model)
    alias = tied_names(model)
    lora = LORA.of(model)
    rows = {table.name + ROWS_KEY: path for path, table in row_paths(model).items()}

    def value(key: str) -> Any:
        name = key.removeprefix(PREFIX)
        found = read(rows[name], ()) if name in rows else state.to_checkpoint(alias.get(name, name), read)
        return as_finite(name, found, "float32")

    parameters = backend_of(model).parameters(model)
    shapes = {name: tuple(parameters[path].value.shape) for name, path in rows.items()}
    for name, (path, at) in names.items():
        order = -1 if state.by_name[alias.get(name, name)][0].transposed else 1
        shapes[name] = tuple(parameters[path].value.shape[len(at) :])[::order]
    specs = {PREFIX + name: (shape, np.dtype(np.float32)) for name, shape in shapes.items()}
    write_tensors(folder / _TENSORS, specs, value)
    modules = {name.rpartition(".")[0] for name in state.by_name if not name.endswith((A, B))}
    modules |= {module.rsplit(".", up)[0] for module in modules for up in range(1, module.count(".") + 1)}
    shorten = partial(_short_names, modules=modules | {name.rpartition(".")[0] for name in alias})
    adapted = [site for site in linear_sites(model) if A in site.layout.parameters]
    stored = model.state_map().pieces if hasattr(model, "state_map") else ()
    in_out = any(site.layout.transposed for site in adapted) or any(piece.transposed for piece in stored)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if hasattr(model, "get_input_embeddings") else None,
        "base_model_name_or_path": base,
        "revision": commit,
        "r": lora.rank,
        "lora_alpha": int(alpha) if (alpha := lora.effective_alpha).is_integer() else alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rank_stabilized,
        "target_modules": shorten({name for site in adapted for name in site.names}),
        "modules_to_save": sorted({name.rpartition(".")[0] for name in names if not name.endswith((A, B))}) or None,
        "fan_in_fan_out": in_out,
        "bias": "none",
        "inference_mode": True,
    }
    if rows:
        config["trainable_token_indices"] = {name.removesuffix(ROWS_KEY): list(lora.train_tokens) for name in rows}
    config |= _for_experts(model, lora, adapted)
    write_json(folder / _CONFIG, config)
    changes = DESCRIBED.get(model)
    more = {"model": json.loads(changes)} if changes else {}
    if config["lora_dropout"] != lora.dropout:
        more["dropout"] = lora.dropout
    write_record(folder, quantizer, base_fingerprint=fingerprint, **more)


def _agrees(key: str, asked: Any, saved: Any) -> bool:
    """Each of a plan's names must select a saved module, and its targets must select them all."""
    saved = [] if saved is None else saved
    if not isinstance(asked, tuple):
        return asked in (None, saved)
    selected = [{module for module in saved if fnmatchcase(f".{module}.", f"*.{name}.*")} for name in asked]
    return all(selected) and (key == "train_modules" or set().union(*selected) == set(saved))


def _for_experts(model: Module, lora: LoraOptions, adapted: list[LinearSite]) -> dict[str, Any]:
    """PEFT adapts transformers' fused tensors, and joins the gate's and the up layer's adapters at twice the rank.

    It works that out by itself for some families only. On such tensors it takes no dropout.
    """
    fused = set()
    for site in (site for site in adapted if site.layout.grouped):
        parent, _, name = site.path.rpartition(".")
        fused.add(
            "experts.down_proj" if name == submodule(model, parent).expert_layers()[2] else "experts.gate_up_proj"
        )
    if not fused:
        return {}
    rank = lora.rank
    alpha = lora.scale * lora.rank
    joined = r".*\.experts\.gate_up_proj"
    config: dict[str, Any] = {
        "target_parameters": sorted(fused),
        "rank_pattern": {joined: 2 * rank},
        "alpha_pattern": {joined: 2 * alpha},
    }
    return config | {"lora_dropout": 0.0} | ({"use_rslora": False, "lora_alpha": alpha} if lora.rank_stabilized else {})


def _short_names(chosen: set[str], modules: set[str]) -> list[str]:
    """Names such as q_proj, which all readers know, if they select the same modules."""
    short = {name.rpartition(".")[2] for name in chosen}
    same = {name for name in modules if name.rpartition(".")[2] in short} == chosen
    return sorted(short if same else chosen)


def _module_of(name: str) -> str:
    return ".".join(name.split(".")[: -2 if name.endswith((A, B)) else -1])


def _trained_names(model: Module) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The path and stack position of each tensor that belongs in the adapter, but for the trained rows."""
    parameters = backend_of(model).parameters(model)
    trained = {path for path, parameter in parameters.items() if parameter.trainable} - row_paths(model).keys()
    names = {piece.name: (piece.live, piece.at) for piece in named_state(model).pieces if piece.live in trained}
    return names | {alias: names[name] for alias, name in tied_names(model).items() if name in names}
