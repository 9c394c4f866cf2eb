"""Makes the trained turns of a chat. Each is the prompt that inference would give, and then the reply."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from meshwright import UsageError
from meshwright_train.finetune.data import supplied, thinking
from meshwright_train.finetune.data.endings import Ending, find_ending, special_pattern
from meshwright_train.finetune.data.records import Chat, Message, Notes, Text
from meshwright_train.finetune.data.rendering import MARK, QUESTION, SAMPLE, Template

# A shorter end of a prompt, such as ":", is no sign that a template wrote it.
_SHORTEST_SIGN = 4


class Turn(NamedTuple):
    """Only `reply` is trained. It ends with the token `end`, and `rest` is what the template writes after it."""

    prompt: str
    reply: str
    end: str
    rest: str = ""


class Signs(NamedTuple):
    """What shows that a text has been through the template."""

    #: The special tokens of a prompt, but for BOS and EOS.
    tokens: tuple[str, ...] = ()
    #: What follows the user's words in a prompt.
    suffix: str = ""
    #: The token that ends a reply.
    end: str = ""


class ChatFormat:
    """A tokenizer with its own chat templates, or with the one that the plan gives in the place of all."""

    def __init__(self, tokenizer: Any, template: str | None, variables: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._given = template
        self._variables = dict(variables)
        self._eos: str = tokenizer.eos_token or ""
        self._templates: dict[str, Template] = {}
        self._endings: dict[str, Ending] = {}
        self.exists = bool(template or tokenizer.chat_template)
        for name in variables:
            if not re.search(rf"\b{re.escape(name)}\b", str(template or tokenizer.chat_template)):
                raise UsageError(
                    f"data.template_variables sets {name!r}, which the chat template does not read. Mend or remove it."
                )

    def cleaned(self, chat: Chat, notes: Notes) -> Chat:
        """The row with the plan's variables, no end token within a reply, and no empty reply among the trained.

        Args:
            chat: The row.
            notes: Told of the empty replies.
        """
        chat = replace(chat, variables=self._variables | chat.variables)
        if not chat.trained:
            return chat
        ending = self._ending(chat, chat.messages[: chat.trained[0]])
        messages = list(map(dict, chat.messages))
        for reply in (message for message in messages if message["role"] == "assistant"):
            reply["content"] = self._without_end(reply["content"], ending.token)
        trained = [index for index in chat.trained if not supplied.is_empty(messages[index])]
        if trained and trained != chat.trained:
            notes.add("These chats have an empty reply, which is not trained: {}.", chat.where)
        return replace(chat, messages=messages, trained=trained)

    def turns(self, chat: Chat) -> Iterator[Turn]:
        """The trained turns of a `cleaned` row, one at a time, since each has all that came before it."""
        if not chat.trained:
            return
        self._check_nothing_dropped(chat)
        for index in chat.trained:
            turn = self._turn(chat, index)
            if index == chat.trained[-1] and index + 1 < len(chat.messages):
                whole = self._template(chat).render(chat, chat.messages)
                so_far = turn.prompt + turn.reply
                turn = turn._replace(rest=whole[len(so_far) :]) if whole.startswith(so_far) else turn
            yield turn

    def is_rendered(self, text: str) -> bool:
        """Whether a text has been through the template already."""
        tokens, suffix, _ = self.signs
        bare = text.strip().removeprefix(self._tokenizer.bos_token or "").lstrip()
        return bare.startswith(tokens) or bare.endswith(tokens) or (len(suffix) >= _SHORTEST_SIGN and suffix in text)

    def rendered_turns(self, row: Text) -> list[Turn]:
        """The turn of a completion whose prompt `is_rendered`, or none if the completion is empty."""
        end = self.signs.end
        reply = self._without_end(row.text[row.start :], end)
        return [Turn(row.text[: row.start], reply + end, end)] if reply.strip() else []

    @cached_property
    def signs(self) -> Signs:
        """There are none without a template that renders a lone question."""
        with suppress(UsageError):
            chat = replace(SAMPLE, variables=self._variables)
            prompt = self._template(chat).render(chat, [QUESTION | {"content": MARK}], prompt=True)
            tokens = set(self._special.findall(prompt)) - {self._tokenizer.bos_token, self._eos}
            return Signs(tuple(tokens), prompt.partition(MARK)[2].strip(), self._ending(chat, [QUESTION]).token)
        return Signs()

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return special_pattern(self._tokenizer)

    def _template(self, chat: Chat) -> Template:
        if not self.exists:
            raise UsageError(
                f"{chat.where} is a chat, but this model has no chat template. Set data.chat_template to chatml, "
                "to a chat model's name or to a Jinja file, or use the model's Instruct version."
            )
        try:
            text = self._given or self._tokenizer.get_chat_template(None, chat.tools)
        except ValueError:
            raise UsageError("None of this model's chat templates is its default. Set data.chat_template.") from None
        if text not in self._templates:
            self._templates[text] = Template(self._tokenizer, text)
        return self._templates[text]

    def _ending(self, chat: Chat, history: list[Message]) -> Ending:
        template = self._template(chat)
        if template.text not in self._endings:
            self._endings[template.text] = find_ending(template, chat, history, self._special, self._eos)
        return self._endings[template.text]

    def _without_end(self, content: str, end: str) -> str:
        tokens = [token for token in (end, self._eos) if token]
        while token := next(filter(content.rstrip().endswith, tokens), None):
            content = content.rstrip().removesuffix(token)
        return content

    def _turn(self, chat: Chat, index: int) -> Turn:
        template = self._template(chat)
        history = chat.messages[:index]
        message = chat.messages[index]
        # A chat that begins with a reply has no prompt but the opening of that turn.
        prompt = template.render(chat, history, prompt=True) if history else _opening(template, chat, history)
        opened = thinking.opened_by(prompt)
        said = thinking.split(message, opened)
        if thinking.is_closed_by(prompt):
            if said.reasoning.strip():
                raise UsageError(
                    f"{chat.where}: message {index + 1} has reasoning, but the chat template's prompt turns thinking "
                    "off. Turn it on, as with --set data.template_variables.enable_thinking=true, or remove it."
                )
            message = message | {"content": said.answer.lstrip("\n")} if said.tags else message
        reply = _reply(template, chat, history, thinking.for_template(message, said, template.text), prompt)
        if opened:
            reply = thinking.continued(prompt, opened, reply, said)
        for part in (said.reasoning, said.answer) if said.tags else (said.answer,):
            if word := supplied.lost_word(part, reply):
                raise supplied.dropped(chat, f"a part of message {index + 1} ({word[:40]!r} and what is near it)")
        ending = self._ending(chat, history)
        reply, rest = ending.close(reply, has_calls="tool_calls" in message)
        if (
            "tool_calls" in message
            and ending.token
            and reply.count(ending.token) > 1 + str(message).count(ending.token)
        ):
            raise UsageError(
                f"{chat.where}: the chat template ends the turn between the tool calls of message {index + 1}, so the "
                "model would stop there. Give that message fewer calls, or set data.chat_template."
            )
        end = ending.call_token if ending.call_token and reply.endswith(ending.call_token) else ending.token
        return Turn(prompt, reply, end, rest)

    def _check_nothing_dropped(self, chat: Chat) -> None:
        marked, missing = supplied.marked(chat)
        for index in reversed(chat.trained):
            try:
                turn = self._turn(marked, index)
            except UsageError:
                self._turn(chat, index)  # The row's own error has no marks in its words.
                raise
            shown = supplied.marks_in(turn.prompt) | supplied.marks_in(turn.reply)
            missing = {mark: what for mark, what in missing.items() if mark not in shown}
            if not missing:
                return
        raise supplied.dropped(chat, next(iter(missing.values())))


def _opening(template: Template, chat: Chat, history: list[Message]) -> str:
    """All that the template writes before the content of a reply."""
    return template.render(chat, [*history, {"role": "assistant", "content": MARK}]).rpartition(MARK)[0]


def _reply(template: Template, chat: Chat, history: list[Message], message: Message, prompt: str) -> str:
    """What the template writes for a last message, from where the model takes over."""
    text = template.render(chat, [*history, message])
    if text.startswith(prompt):
        return text[len(prompt) :]
    if not history:
        return text[_shared(prompt, text) :]
    # The template writes the history or the start of the turn in another way once the reply is there. So the two
    # are compared from the end of the message before.
    anchor = "MESHWRIGHTANCHORX"
    anchored = [*history[:-1], history[-1] | {"content": history[-1]["content"] + anchor}]
    _, found, text = template.render(chat, [*anchored, message]).rpartition(anchor)
    if not found:
        raise supplied.dropped(chat, f"the content of message {len(history)} ({history[-1]['role']})")
    given = template.render(chat, anchored, prompt=True).rpartition(anchor)[2]
    if text.startswith(given):
        return text[len(given) :]
    opening = _opening(template, chat, anchored).rpartition(anchor)[2]
    if opened := thinking.opened_by(prompt):  # The model closes what the prompt has opened.
        opening = opening.partition(opened.closer)[0]
    return text[max(_shared(given, text), _shared(opening, text)) :]


def _shared(start: str, text: str) -> int:
    """How much of `start` the text begins with, short of half a tag such as the < of <think> and </think>."""
    common = os.path.commonprefix([start, text])
    return len(common if common == start else re.sub(r"<[^<>\s]*\Z", "", common))
