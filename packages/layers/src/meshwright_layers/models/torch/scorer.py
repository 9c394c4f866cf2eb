"""A scorer in PyTorch: transformers' sequence classifier, made to score every token and not only the last."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.utils.generic import ModelOutput

from meshwright import UsageError
from meshwright.modules import SCORE
from meshwright.modules.torch import gathered, wrap_forward
from meshwright_layers.nn.heads import token_scores


@dataclass
class TokenScores(ModelOutput):
    """A scorer's output. The scores are called `logits`, so that the probes read it like a language model's."""

    logits: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    router_logits: tuple[Tensor, ...] | None = None


def score_every_token(model: Any) -> None:
    """Replace a sequence classifier's forward, or refuse one whose head is not a single linear layer."""
    head = getattr(model, SCORE, None)
    owners = {path.partition(".")[0] for path, _ in model.named_parameters()}
    if not isinstance(head, nn.Linear) or head.bias is not None or owners != {model.base_model_prefix, SCORE}:
        raise UsageError(
            f"The head of {type(model).__name__} is not one linear layer named {SCORE}, without a bias, as a decoder's "
            "is. Name a model of another family."
        )
    wrap_forward(model, _forward)
    config = model.config.get_text_config()
    if "router_logits" in (model.base_model._can_record_outputs or {}):
        # The balance loss finds these on the model, where only the language model's class puts them.
        for key in ("router_aux_loss_coef", "num_experts_per_tok"):
            if hasattr(config, key):
                setattr(model, key, getattr(config, key))


def _forward(model: Any, pooling_forward: Callable[..., Any], /, **kwargs: Any) -> TokenScores:
    output = model.base_model(**kwargs)
    scores = token_scores(output.last_hidden_state, gathered(getattr(model, SCORE).weight))
    return TokenScores(scores, output.get("hidden_states"), output.get("router_logits"))
