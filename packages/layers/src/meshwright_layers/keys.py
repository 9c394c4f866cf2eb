"""What one part of this package records on a model, for another to read."""

from typing import TYPE_CHECKING

from meshwright.modules.keys import Key

if TYPE_CHECKING:
    from meshwright_layers.options import LoraOptions
    from meshwright_layers.transforms.swapping.torch.root import Findings

#: What the probes have found out about a transformers language model.
FINDINGS: "Key[Findings]" = Key("findings")
#: The options of a model's adapter.
LORA: "Key[LoraOptions]" = Key("lora")
#: Of a model that `Pretrained` built: what the plan changed in its config and tokenizer, as JSON.
DESCRIBED = Key[str]("described")
