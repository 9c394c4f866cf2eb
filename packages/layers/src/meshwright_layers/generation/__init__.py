"""Text generation from a loaded model. The backends only give logits: all that is decided from them is decided here.

`texts` tokenizes the prompts, and `sampler` answers them: `sizing` fits a cache to the memory, `scheduler` makes the
steps, one of the `backends` runs them, `sampling` picks the tokens, and `answers` turns those into text.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from meshwright import UsageError
from meshwright.options import validate
from meshwright_layers.generation.answers import Answer, Delta, collected, in_order
from meshwright_layers.generation.backends import backend
from meshwright_layers.generation.image_prompts import encode_with_images, has_image_parts, open_image
from meshwright_layers.generation.sampler import Request, sample, stop_tokens
from meshwright_layers.generation.texts import Prompt, as_prompts, encode
from meshwright_layers.hf.prompting import sampling_settings
from meshwright_layers.models.calls import SCORER
from meshwright_layers.options import GenerateOptions

if TYPE_CHECKING:
    from meshwright_layers.pretrained import Pretrained

__all__ = [
    "Answer",
    "ContextError",
    "Delta",
    "Request",
    "check_caches",
    "check_prompt",
    "collected",
    "encode_with_images",
    "in_order",
    "sample",
    "sampling_settings",
    "stop_tokens",
]


class ContextError(UsageError):
    """A prompt leaves no room for an answer in the model's context.

    Args:
        *args: The message.
        keys: The keys of the plan that it is about.
    """


def generate(
    pretrained: "Pretrained",
    prompts: Prompt | Sequence[Prompt],
    *,
    images: Any = (),
    chat_template: str | None = None,
    log_probs: bool = False,
    **settings: Any,
) -> list[Answer]:
    """Generate an answer for each prompt.

    On a mesh, every process must make the same call.

    Args:
        pretrained: The model and its tokenizer. It is loaded if that is still to do.
        prompts: One prompt or several. Each is a text, a list of chat messages, or token ids.
        images: One image or several, which each prompt is shown: paths, `data:` URLs, bytes, or images of Pillow's. A
            chat may instead have its own, as parts such as `{"type": "image", "path": "cat.png"}`.
        chat_template: A Jinja template to use in place of the tokenizer's.
        log_probs: Whether to give each token's log-probability, and the entropy of its distribution.
        **settings: Keys of [generate], such as `max_new_tokens` and `temperature`, which override the plan's.

    Returns:
        The answers, in the order of the prompts.
    """
    deltas = stream(pretrained, prompts, images=images, chat_template=chat_template, log_probs=log_probs, **settings)
    return collected(deltas)


def stream(
    pretrained: "Pretrained",
    prompts: Prompt | Sequence[Prompt],
    *,
    images: Any = (),
    chat_template: str | None = None,
    log_probs: bool = False,
    **settings: Any,
) -> Iterator[Delta]:
    """Stream the answers of `generate`, a token at a time. It checks the prompts at once, before it loads weights.

    Args:
        pretrained: The model and its tokenizer. It is loaded if that is still to do.
        prompts: One prompt or several. Each is a text, a list of chat messages, or token ids.
        images: One image or several, which each prompt is shown: paths, `data:` URLs, bytes, or images of Pillow's. A
            chat may instead have its own, as parts such as `{"type": "image", "path": "cat.png"}`.
        chat_template: A Jinja template to use in place of the tokenizer's.
        log_probs: Whether to give each token's log-probability, and the entropy of its distribution.
        **settings: Keys of [generate], such as `max_new_tokens` and `temperature`, which override the plan's.

    Returns:
        The tokens as they are generated. Those of a batch's answers are interleaved.
    """
    if pretrained.labels is not None:
        raise UsageError(f"This model cannot generate, because {SCORER}. Name a language model.")
    planned = pretrained.plan.generate.model_dump(exclude_unset=True)
    options = validate(GenerateOptions, planned | settings, "generate")
    given = [open_image(image, "The prompt") for image in (images if isinstance(images, list | tuple) else [images])]
    requests = []
    repeats = Counter[tuple[int, ...]]()
    for index, prompt in enumerate(as_prompts(prompts)):
        where = f"Prompt {index + 1}"
        image_arguments = None
        if given or has_image_parts(prompt):
            tokens, image_arguments = encode_with_images(pretrained, prompt, given, options, chat_template, where)
        else:
            tokens = encode(pretrained.tokenizer, prompt, options, chat_template, pretrained.prompting)
        check_prompt(pretrained, tokens, where)
        repeats[tuple(tokens)] += 1
        requests.append(Request(tokens, repeats[tuple(tokens)], image_arguments))
    lengths = [len(request.tokens) for request in requests if request.image_arguments is None]
    check_caches(pretrained, options, has_texts=bool(lengths), has_images=len(lengths) < len(requests))
    return sample(
        pretrained, requests, options, count=len(lengths), longest=max(lengths, default=0), log_probs=log_probs
    )


def check_caches(pretrained: "Pretrained", options: GenerateOptions, *, has_texts: bool, has_images: bool) -> None:
    """Refuse the keys that would do nothing for these prompts, or that the model cannot serve. It reads no weights.

    Args:
        pretrained: The model.
        options: The settings of this generation.
        has_texts: Whether a prompt has no image.
        has_images: Whether a prompt has one.
    """
    if has_images:
        from .torch import refuse_cache_keys

        refuse_cache_keys(pretrained.plan, "the prompt has images")
    elif options.image_options:
        raise UsageError("generate.image_options would do nothing, since no prompt has an image. Remove the key.")
    if has_texts:
        backend(pretrained.framework).check(pretrained)


def check_prompt(pretrained: "Pretrained", tokens: list[int], where: str) -> None:
    """Refuse a prompt that fills the model's context, or has a token that the model lacks.

    Args:
        pretrained: The model.
        tokens: The prompt's ids.
        where: Its name, for the message.
    """
    config = pretrained.config.get_text_config()
    context = pretrained.context
    if context is not None and len(tokens) >= context:
        remedy = "Shorten it"
        if hasattr(config, "rope_parameters"):
            remedy += ", or raise model.context, best with a [rotary] that stretches it"
        raise ContextError(
            f"{where} has {len(tokens):,} tokens, which leaves no room for an answer in this model's "
            f"context of {context:,}. {remedy}."
        )
    if min(tokens) < 0 or max(tokens) >= config.vocab_size:
        raise UsageError(f"{where} has a token that the model, with its {config.vocab_size} embeddings, lacks.")
