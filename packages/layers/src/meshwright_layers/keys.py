"""What one part of this package records on a model, for another to read."""

from typing import TYPE_CHECKING

from meshwright.modules.keys import Key

if TYPE_CHECKING:
    from meshwright_layers.options import LoraOptions
    from meshwright_layers.transforms.swapping.torch.findings import Findings

#: What the probes have found out about a transformers language model.
FINDINGS: "Key[Findings]" = Key("findings")
#: The options of a model's LoRA adapter.
LORA: "Key[LoraOptions]" = Key("lora")
#: What the plan changed in the config and tokenizer, as JSON. Only a model that `Pretrained` built has this key.
DESCRIBED = Key[str]("described")
#: The token that a saved scorer names as its padding.
SCORING_PAD_ID = Key[int | None]("scoring_pad_id")
