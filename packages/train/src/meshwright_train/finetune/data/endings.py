"""Finds the token that ends a reply, at which the model must stop."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from meshwright import UsageError
from meshwright_train.finetune.data.records import Chat, Message
from meshwright_train.finetune.data.rendering import MARK, QUESTION, Template, sample_call

_REPLY: Message = {"role": "assistant", "content": MARK}
_RESULT: Message = {"role": "tool", "content": "!", "tool_call_id": "000000000", "name": "sample"}


@dataclass(frozen=True)
class Ending:
    """How a template ends replies. The tokens are empty if neither it nor the tokenizer has one."""

    token: str
    #: What the template writes after the token, or in the place of one. The model has stopped by then.
    tail: str = ""
    #: The token that ends tool calls, if that is another.
    call_token: str = ""
    #: Whether the tokens are those that open the next turn, so that no reply is rendered with them.
    is_next_role: bool = False

    def close(self, reply: str, *, has_calls: bool) -> tuple[str, str]:
        """A rendered reply up to its end token, and what the template wrote after that.

        Args:
            reply: All that the template wrote for the last message.
            has_calls: Whether that message calls tools.
        """
        body = reply.removesuffix(self.tail)
        own = self.call_token if has_calls else ""
        for token in filter(None, (self.token, own)):
            if body.rstrip().endswith(token):
                return body.rstrip(), reply[len(body.rstrip()) :]
        return body + (own if own and self.is_next_role else self.token), ""


def special_pattern(tokenizer: Any) -> re.Pattern[str]:
    """Matches any of the tokenizer's added tokens."""
    tokens = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def find_ending(template: Template, chat: Chat, history: list[Message], special: re.Pattern[str], eos: str) -> Ending:
    """Render a reply, and look at what follows it.

    Args:
        template: The template.
        chat: A row that it can render.
        history: Messages of that row which a reply may follow.
        special: Matches the tokenizer's added tokens.
        eos: The tokenizer's EOS, which ends replies that the template ends with no token.
    """

    def after_reply(*more: Message, prompt: bool = False) -> str:
        _, mark, after = template.render(chat, [*history, _REPLY, *more], prompt=prompt).rpartition(MARK)
        if not mark:
            raise UsageError(f"{chat.where}: the chat template drops or changes replies. Set data.chat_template.")
        return after

    closing = after_reply()
    # Some templates add an EOS that ends the chat and not the turn. It goes if the chat goes on.
    always = os.path.commonprefix([closing, after_reply(prompt=True)])
    if end := _last_of_run(always, special, eos) or _last_of_run(closing, special, eos):
        ending = Ending(end[0], tail=closing[end.end() :])
    else:
        ending = Ending(eos, tail=closing)
        with suppress(UsageError):
            if opener := special.match(after_reply(QUESTION).lstrip()):
                ending = Ending(opener[0], is_next_role=True)
    with suppress(UsageError):  # Many templates know no tools.
        ending = replace(ending, call_token=_call_token(template, chat, ending, special))
    return ending


def _last_of_run(closing: str, special: re.Pattern[str], eos: str) -> re.Match[str] | None:
    """The first special token, or the last of several that lead up to EOS or to the end of the turn."""
    first = last = special.search(closing)
    while last and last[0] != eos:
        following = special.match(closing, last.end())
        if following is None:
            return first if closing[last.end() :].strip() else last
        last = following
    return last


def _call_token(template: Template, chat: Chat, ending: Ending, special: re.Pattern[str]) -> str:
    if ending.is_next_role:
        alone = template.render(chat, [QUESTION, sample_call()])
        answered = template.render(chat, [QUESTION, sample_call(), _RESULT])
        opener = special.match(answered.removeprefix(alone).lstrip()) if answered.startswith(alone) else None
        return opener[0] if opener else ""
    # A token that stands between two calls closes a call, and not the reply.
    calls = template.render(chat, [QUESTION, sample_call(2)]).partition(MARK)[2].removesuffix(ending.tail).rstrip()
    tokens = special.findall(calls)
    is_final = tokens and calls.endswith(tokens[-1]) and tokens.count(tokens[-1]) == 1
    return tokens[-1] if is_final else ""
