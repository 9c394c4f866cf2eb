"""Writes an adapter's model card, README.md, with code that loads it onto its base as that was in training."""

import json
from pathlib import Path
from typing import Any

from meshwright.interfaces import Quantizer
from meshwright.modules import Module, linear_sites
from meshwright_layers.hf.files.record import RECORD
from meshwright_layers.hf.files.source import read_json
from meshwright_layers.keys import DESCRIBED
from meshwright_layers.transforms.lora import tied_names

_BEGIN = "<!-- Meshwright: begin -->"
_END = "<!-- Meshwright: end -->"
_BITSANDBYTES_BLOCK_SIZE = 64

_PAGE = """\
# LoRA adapter for {base}

{caution}Run the code in this folder, or put the folder's path in the place of `"."`.

## With transformers

```python
{transformers_code}
```
{prompting}
## With Meshwright

```python
import meshwright as mw
from meshwright_layers import Pretrained

pretrained = Pretrained(mw.Plan(model={{"name": "."{trust}}}))
model = pretrained.load()
```
"""
_CAUTION = """\
**It was trained on a {kind} base, which `adapter_config.json` cannot say.** With peft's defaults it is put onto
the published base, and gives other answers.

"""
_WITH_PEFT = """\
import torch
import transformers
from peft import PeftModel

base = transformers.AutoModelForCausalLM.from_pretrained(
{arguments}
){resize}
model = PeftModel.from_pretrained(base, ".").eval()"""
_BITSANDBYTES = """quantization_config=transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="{name}",
        bnb_4bit_compute_dtype=torch.float32,
        llm_int8_skip_modules={dense},
    )"""
_MERGED = """\
import meshwright as mw
import transformers
from meshwright_layers import Pretrained

# Stock libraries cannot make this base, so write it once, with the adapter merged in.
Pretrained(mw.Plan(model={{"name": "."{trust}}})).export_merged("merged")
model = transformers.AutoModelForCausalLM.from_pretrained("merged"{trust_argument})"""


def write_readme(
    folder: Path,
    model: Module,
    base: str,
    commit: str | None,
    quantizer: Quantizer | None,
    *,
    is_stored_quantized: bool = False,
    trust_remote_code: bool = False,
) -> None:
    """Write it last, since it describes the folder's other files. Any text but our own section stays."""
    changes = json.loads(DESCRIBED.get(model) or "{}").get("config", {})
    trust = ', "trust_remote_code": True' if trust_remote_code else ""
    peft_can_quantize = quantizer is None or (not is_stored_quantized and _matches_bitsandbytes(model, quantizer))
    if peft_can_quantize and changes.keys() <= {"vocab_size"}:
        code = _peft_code(model, base, commit, quantizer, changes, trust_remote_code)
        if (folder / "generation_config.json").exists():
            code += (
                '\nmodel.generation_config.update(**transformers.GenerationConfig.from_pretrained(".").to_diff_dict())'
            )
    else:
        code = _MERGED.format(trust=trust, trust_argument=", trust_remote_code=True" if trust_remote_code else "")
    if (folder / "tokenizer_config.json").exists():
        code += '\ntokenizer = transformers.AutoTokenizer.from_pretrained(".")'
    caution = ""
    if quantizer or changes:
        caution = _CAUTION.format(kind="quantized" if quantizer else "changed")
    advice = _prompting_advice(folder)
    section = _PAGE.format(base=base, caution=caution, transformers_code=code, prompting=advice, trust=trust)
    # The Hub refuses a base_model that is not one of its own.
    base_model = f"base_model: {base}\n" if commit else ""
    _replace_section(folder / "README.md", section, header=f"---\nlibrary_name: peft\n{base_model}---\n\n")


def _replace_section(path: Path, section: str, *, header: str) -> None:
    """Put the section between our markers. Only a new file gets the header."""
    text = path.read_text("utf-8") if path.exists() else header
    before, _, rest = text.partition(_BEGIN)
    after = rest.partition(_END)[2] or "\n"
    path.write_text(f"{before}{_BEGIN}\n{section}{_END}{after}", "utf-8")


def _matches_bitsandbytes(model: Module, quantizer: Quantizer) -> bool:
    """Whether transformers, quantizing as it loads, arrives at the same weights. Its blocks run across rows."""
    layouts = [site.layout for site in linear_sites(model) if site.layout.quantizer is not None]
    return (
        quantizer.name in ("nf4", "fp4")
        and quantizer.block_size == _BITSANDBYTES_BLOCK_SIZE
        and not quantizer.train
        and not any(layout.grouped or layout.in_features % _BITSANDBYTES_BLOCK_SIZE for layout in layouts)
    )


def _peft_code(
    model: Module,
    base: str,
    commit: str | None,
    quantizer: Quantizer | None,
    changes: dict[str, Any],
    trust_remote_code: bool,
) -> str:
    arguments = [json.dumps(base, ensure_ascii=False), "dtype=torch.float32"]
    if commit:
        arguments.append(f'revision="{commit}"')
    if trust_remote_code:
        arguments.append("trust_remote_code=True")
    if quantizer is not None:
        dense = {name for site in linear_sites(model) if site.layout.quantizer is None for name in site.names}
        dense |= {name.removesuffix(".weight") for name in tied_names(model)}
        arguments.append(_BITSANDBYTES.format(name=quantizer.name, dense=json.dumps(sorted(dense))))
    resize = f"\nbase.resize_token_embeddings({changes['vocab_size']})" if changes else ""
    return _WITH_PEFT.format(arguments="\n".join(f"    {argument}," for argument in arguments), resize=resize)


def _prompting_advice(folder: Path) -> str:
    prompting = read_json(folder / RECORD).get("prompting") or {}
    lines = []
    if prompting.get("form") == "text":
        lines.append("Give it plain text, with no chat template.")
    if prompting.get("system") is not None:
        lines.append(f"Begin a chat with the system message {json.dumps(prompting['system'], ensure_ascii=False)}.")
    if prompting.get("template_variables"):
        lines.append(f"Pass `**{prompting['template_variables']!r}` to `apply_chat_template`.")
    return "".join(f"\n{line}\n" for line in lines)
