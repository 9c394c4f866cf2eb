"""A reply's reasoning, which rows and templates spell in several ways, and which a prompt may open or close."""

from typing import NamedTuple

from meshwright_train.finetune.data.records import Message

#: The keys under which a message may have its reasoning.
KEYS = ("reasoning_content", "thinking", "reasoning")


class Tags(NamedTuple):
    opener: str
    closer: str


_THINK = Tags("<think>", "</think>")
_TAGS = (
    _THINK,
    *(Tags(f"<{name}>", f"</{name}>") for name in ("thought", "thinking", "reasoning", "seed:think")),
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>thought", "<channel|>"),
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),
)


class Reply(NamedTuple):
    """`tags` are those around the reasoning, if it was written within the content."""

    reasoning: str
    answer: str
    tags: Tags | None = None


def opened_by(prompt: str) -> Tags | None:
    """The tags of the reasoning that a prompt has begun for the model."""
    end = prompt.rstrip()
    return next((tags for tags in _TAGS if end.endswith(tags.opener)), None)


def is_closed_by(prompt: str) -> bool:
    """Whether a prompt ends the reasoning before the model has its turn."""
    return prompt.rstrip().endswith(tuple(tags.closer for tags in _TAGS))


def split(message: Message, opened: Tags | None) -> Reply:
    """A message's reasoning and its answer.

    Args:
        message: An assistant's message.
        opened: The tags that its prompt has opened, so that the content needs only the second.
    """
    content: str = message["content"]
    if key := next((key for key in KEYS if isinstance(message.get(key), str) and message[key].strip()), None):
        return Reply(message[key], content)
    start = content.lstrip()
    for tags in _TAGS:
        if (tags == opened or start.startswith(tags.opener)) and tags.closer in start:
            reasoning, _, answer = start.removeprefix(tags.opener).partition(tags.closer)
            return Reply(reasoning, answer, tags)
    return Reply("", content)


def for_template(message: Message, reply: Reply, template: str) -> Message:
    """The message with its reasoning under the keys that a template reads.

    Args:
        message: An assistant's message.
        reply: What `split` makes of it.
        template: The template's text.
    """
    keys = [key for key in KEYS if any(f"{before}{key}" in template for before in ".'\"")]
    if reply.tags is None:
        return message | dict.fromkeys(keys, reply.reasoning) if reply.reasoning else message
    if keys and reply.reasoning.strip() and reply.tags.closer in template:
        return message | dict.fromkeys(keys, reply.reasoning.strip("\n")) | {"content": reply.answer.lstrip("\n")}
    return message


def continued(prompt: str, tags: Tags, rendered: str, reply: Reply) -> str:
    """What the model writes after a prompt that has opened the reasoning: the rest of that, and the answer.

    Args:
        prompt: The prompt.
        tags: Those that it has opened.
        rendered: The reply as the template wrote it, which may lack the reasoning or open it again.
        reply: The row's own reasoning and answer.
    """
    gap = prompt[len(prompt.rstrip()) :]
    if rendered.lstrip().startswith(tags.opener):
        rendered = rendered.lstrip().removeprefix(tags.opener).removeprefix(gap)
    if tags.closer in rendered:
        return rendered
    if reply.tags == tags:
        return reply.reasoning.removeprefix(gap) + tags.closer + rendered
    before_answer = gap * 2 if tags == _THINK else ""
    return reply.reasoning.strip() + gap + tags.closer + before_answer + rendered
