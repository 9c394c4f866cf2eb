"""Finds the end-of-turn token: the one with which a chat template ends a reply, and at which the model must stop."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from meshwright import UsageError
from meshwright_train.finetune.data.records import Chat, Message
from meshwright_train.finetune.data.rendering import MARK, PROBE_QUESTION, Template, probe_tool_call

_PROBE_REPLY: Message = {"role": "assistant", "content": MARK}
_PROBE_TOOL_RESULT: Message = {"role": "tool", "content": "!", "tool_call_id": "000000000", "name": "sample"}


@dataclass(frozen=True)
class Ending:
    """How a chat template ends replies.

    Attributes:
        token: The end-of-turn token. It is empty if neither the template nor the tokenizer has one.
        tail: What the template writes after the token, or in the place of one. The model has stopped by then.
        tool_call_token: The token that ends a reply of tool calls, if that is another.
        opens_next_turn: Whether the tokens are those that open the next turn, so that no reply is rendered with them.
    """

    token: str
    tail: str = ""
    tool_call_token: str = ""
    opens_next_turn: bool = False

    def split_reply(self, rendered: str, *, has_tool_calls: bool) -> tuple[str, str]:
        """Split a rendered reply after its end token, which is appended if the template wrote none.

        Args:
            rendered: All that the template wrote for the last message.
            has_tool_calls: Whether that message calls tools.

        Returns:
            The reply with its end token, and what the template wrote after that.
        """
        body = rendered.removesuffix(self.tail)
        stripped = body.rstrip()
        tool_call_token = self.tool_call_token if has_tool_calls else ""
        for token in (self.token, tool_call_token):
            if token and stripped.endswith(token):
                return stripped, rendered[len(stripped) :]
        if tool_call_token and self.opens_next_turn:
            return body + tool_call_token, ""
        return body + self.token, ""


def added_token_pattern(tokenizer: Any) -> re.Pattern[str]:
    """A pattern that matches any of a tokenizer's added tokens, the longest first.

    Args:
        tokenizer: A tokenizer of transformers.
    """
    tokens = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def find_ending(
    template: Template, chat: Chat, history: list[Message], added_tokens: re.Pattern[str], eos: str
) -> Ending:
    """Find how a template ends replies, by rendering one and looking at what follows it.

    Args:
        template: The template.
        chat: A chat that it can render.
        history: Messages of that chat which a reply may follow.
        added_tokens: Matches the tokenizer's added tokens.
        eos: The tokenizer's EOS, which ends replies that the template ends with no token.
    """

    def text_after_reply(*later_messages: Message, add_generation_prompt: bool = False) -> str:
        messages = [*history, _PROBE_REPLY, *later_messages]
        _, mark, after = template.render(chat, messages, add_generation_prompt=add_generation_prompt).rpartition(MARK)
        if not mark:
            raise UsageError(f"{chat.where}: the chat template drops or changes replies. Set data.chat_template.")
        return after

    end_of_chat = text_after_reply()
    # Some templates add an EOS that ends the chat and not the turn. It goes if the chat goes on.
    end_of_turn = os.path.commonprefix([end_of_chat, text_after_reply(add_generation_prompt=True)])
    end_token = _find_end_token(end_of_turn, added_tokens, eos) or _find_end_token(end_of_chat, added_tokens, eos)
    if end_token:
        ending = Ending(end_token[0], tail=end_of_chat[end_token.end() :])
    else:
        ending = Ending(eos, tail=end_of_chat)
        with suppress(UsageError):
            if opener := added_tokens.match(text_after_reply(PROBE_QUESTION).lstrip()):
                ending = Ending(opener[0], opens_next_turn=True)
    with suppress(UsageError):  # Many templates know no tools.
        ending = replace(ending, tool_call_token=_find_tool_call_token(template, chat, ending, added_tokens))
    return ending


def _find_end_token(closing: str, added_tokens: re.Pattern[str], eos: str) -> re.Match[str] | None:
    """The first added token, or the last of several adjacent ones that lead up to EOS or to the end of the turn."""
    first = added_tokens.search(closing)
    last = first
    while last and last[0] != eos:
        following = added_tokens.match(closing, last.end())
        if following is None:
            return first if closing[last.end() :].strip() else last
        last = following
    return last


def _find_tool_call_token(template: Template, chat: Chat, ending: Ending, added_tokens: re.Pattern[str]) -> str:
    if ending.opens_next_turn:
        without_result = template.render(chat, [PROBE_QUESTION, probe_tool_call()])
        with_result = template.render(chat, [PROBE_QUESTION, probe_tool_call(), _PROBE_TOOL_RESULT])
        if not with_result.startswith(without_result):
            return ""
        opener = added_tokens.match(with_result.removeprefix(without_result).lstrip())
        return opener[0] if opener else ""
    # A token that stands between two calls closes a call, and not the reply.
    two_calls = template.render(chat, [PROBE_QUESTION, probe_tool_call(2)])
    after_first_arguments = two_calls.partition(MARK)[2].removesuffix(ending.tail).rstrip()
    tokens = added_tokens.findall(after_first_arguments)
    ends_reply = tokens and after_first_arguments.endswith(tokens[-1]) and tokens.count(tokens[-1]) == 1
    return tokens[-1] if ends_reply else ""
