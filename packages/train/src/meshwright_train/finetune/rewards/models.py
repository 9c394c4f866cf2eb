"""A reward model as a reward. It is on the run's own devices, with a tokenizer of its own."""

import logging
from collections.abc import Sequence
from typing import Any

from meshwright_layers import Pretrained
from meshwright_train.finetune.prediction.scorer import Scorer
from meshwright_train.finetune.rewards.functions import Sample

_log = logging.getLogger("meshwright.train")


class ModelReward:
    """Loads a model that has one score. Every process must make the same calls."""

    def __init__(self, pretrained: Pretrained) -> None:
        self._pretrained = pretrained
        self._scorer = Scorer(pretrained, pretrained.plan)
        self._has_warned = False

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        sequences = [self._truncated(self._tokens(sample.prompt, sample.text)) for sample in samples]
        return list(self._scorer(sequences)[:, 0].tolist())

    def _tokens(self, prompt: Any, answer: str) -> list[int]:
        """A chat goes through the model's template, as does a text if its pairs were trained so."""
        tokenizer = self._pretrained.tokenizer
        tuned = self._pretrained.prompting
        if tokenizer.chat_template is None or (tuned is not None and tuned.form == "text"):
            text = prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)
            end = "" if tuned is None else tokenizer.eos_token or ""
            return list(tokenizer(text + answer + end, verbose=False)["input_ids"])

        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if tuned is not None and tuned.system and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": tuned.system}, *messages]
        variables = {} if tuned is None else tuned.template_variables
        chat = [*messages, {"role": "assistant", "content": answer}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, **variables)
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _truncated(self, tokens: list[int]) -> list[int]:
        """The answer is at the end, so that is kept."""
        context = self._pretrained.context
        if context is None or len(tokens) <= context:
            return tokens
        if not self._has_warned:
            _log.warning("The reward model has a context of %d tokens, and sees only the end of longer texts.", context)
            self._has_warned = True
        return tokens[-context:]
