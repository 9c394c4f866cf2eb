"""Turns records into questions: the tokens that training would put before a row's last reply, and that reply."""

import base64
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from meshwright import Plan, UsageError
from meshwright.arrays import Array
from meshwright_layers import Pretrained
from meshwright_layers.generation import check_prompt, encode_with_images, stop_tokens
from meshwright_train.finetune.data import thinking
from meshwright_train.finetune.data.documents import Document, Encoder
from meshwright_train.finetune.data.prompting import Prompting
from meshwright_train.finetune.data.records import (
    ANSWER_LABELS,
    IMAGE_MARK,
    Answers,
    Chat,
    LabelledText,
    Message,
    Notes,
    Place,
    Record,
    Text,
    Tokens,
    escape_controls,
)
from meshwright_train.finetune.data.rendering import parts_of

# Takes the place of a reply, so that the prompt before it is made as in training.
_SOME_REPLY = "Yes"
# Enough of a prompt's last tokens to show whether it opens the reasoning.
_TOKENS_OF_A_TAG = 12
_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Question:
    """A row that is ready to be answered. Its fields are JSON values.

    Attributes:
        where: Its place in its file.
        shown: What the output has of it: its `prompt`, and any `system` and `expected`.
        sequences: The prompt's tokens. For a scorer, those of each text to score.
        image_chat: If it has images, its `messages` with them, and the template's `variables`.
        opened_tags: The tags of the reasoning that its prompt has begun, if any.
    """

    where: str
    shown: dict[str, Any]
    sequences: list[list[int]]
    image_chat: dict[str, Any] | None = None
    opened_tags: list[str] = field(default_factory=list)


class Questioner:
    """Makes questions for one model. What the plan leaves open is as in that model's fine-tuning.

    Args:
        pretrained: The model. If a row has images, it must not be prepared yet.
        plan: Its [data] and [generate] say how to prompt.
        chat_template: The template that replaces the model's own, if any.

    Attributes:
        notes: Told of what is odd in the rows.
        variables: Those that the chat template is given.
        prompting: How the questions so far were prompted.
    """

    def __init__(self, pretrained: Pretrained, plan: Plan, chat_template: str | None) -> None:
        self._pretrained = pretrained
        self._tokenizer = pretrained.tokenizer
        self._template = chat_template
        self._options = plan.generate
        if self._options.image_options is None and plan.data.image_options:
            self._options = self._options.model_copy(update={"image_options": plan.data.image_options})
        self.notes = Notes()
        self.prompting = Prompting()

        tuned = pretrained.prompting
        self._system = (tuned and tuned.system) if plan.generate.system is None else plan.generate.system
        chat = plan.data.chat if plan.generate.chat is None else plan.generate.chat
        if chat is None and tuned is not None and tuned.form == "text":
            chat = False
        self.variables = plan.data.template_variables | plan.generate.template_variables
        data = plan.data.model_copy(update={"chat": chat, "template_variables": self.variables})
        self.variables = (tuned.template_variables if tuned else {}) | self.variables
        self._encoder = Encoder(self._tokenizer, chat_template, pretrained.config.get_text_config().vocab_size, data)
        self._stop_tokens = stop_tokens(pretrained)

    def stamp(self) -> object:
        """A fingerprint for a cache key, which changes whenever the questions could."""
        return self._encoder.stamp(), self._system, self.variables, self._pretrained.context, sorted(self._stop_tokens)

    def ask(self, record: Record) -> Question:
        """The question of a record. A prompt that the model cannot take is refused."""
        where = escape_controls(str(record.where))
        if isinstance(record, Text) and record.margin_after:
            raise UsageError(f"{where} is far too long to be a prompt. Shorten it, or remove the row.")
        labels = self._pretrained.labels
        if labels is None:
            question = self._for_generation(record)
        else:
            question = self._for_classifier(record) if len(labels) > 1 else self._for_reward_model(record)
        for tokens in question.sequences:
            if not tokens:
                raise UsageError(f"{where} is empty. Fill the row, or remove it.")
            check_prompt(self._pretrained, tokens, where)
        return question

    def with_images(self, image_chat: dict[str, Any], where: str) -> tuple[list[int], dict[str, Any]]:
        """The tokens of a question's `image_chat`, and the model's other arguments, which are too large to keep."""
        options = self._options.model_copy(update={"template_variables": image_chat["variables"]})
        return encode_with_images(self._pretrained, image_chat["messages"], [], options, self._template, where)

    def _for_generation(self, record: Record) -> Question:
        if isinstance(record, Answers):
            question = self._for_generation(record.answers[0])
            if record.label == ANSWER_LABELS[0]:  # A bad answer is not one to match.
                question.shown.pop("expected", None)
            return question
        if isinstance(record, LabelledText):
            messages = [{"role": "user", "content": record.text}, {"role": "assistant", "content": record.label}]
            plain_text = Text(record.where, record.text + record.label, len(record.text), is_splittable=False)
            record = Chat(record.where, messages, [1], plain_text=plain_text, is_completion=True)
        if isinstance(record, Chat):
            return self._from_chat(record)
        if isinstance(record, Text) and not record.is_splittable:
            tokens = self._prompt_tokens(_with_completion(record, _SOME_REPLY))
            return self._question(record.where, {"prompt": record.prompt}, tokens, record.completion)
        assert isinstance(record, Text | Tokens)
        return self._from_tokens(record)

    def _from_chat(self, chat: Chat) -> Question:
        has_reply = bool(chat.messages) and chat.messages[-1]["role"] == "assistant"
        history = chat.messages[:-1] if has_reply else chat.messages
        reply: Message = chat.messages[-1] if has_reply else {"content": ""}
        if not history:
            raise UsageError(f"{escape_controls(str(chat.where))} has no prompt. Add one, or remove the row.")
        shown = _shown_prompt(history)
        chat = self._as_tuned(replace(chat, messages=history))
        if chat.images:
            image_chat = _image_chat(chat)
            tokens, _ = self.with_images(image_chat, escape_controls(str(chat.where)))
            return replace(self._question(chat.where, shown, tokens, reply["content"]), image_chat=image_chat)

        calls_tools = "tool_calls" in reply
        messages = [*chat.messages, reply if calls_tools else {"role": "assistant", "content": _SOME_REPLY}]
        plain_text = chat.plain_text and _with_completion(chat.plain_text, _SOME_REPLY)
        answered = replace(chat, messages=messages, trained_indices=[len(messages) - 1], plain_text=plain_text)
        tokens, reply_tokens = _split_at_last_reply(self._documents(answered)[-1])
        # The model writes a call as the template does.
        return self._question(chat.where, shown, tokens, self._text(reply_tokens) if calls_tools else reply["content"])

    def _from_tokens(self, record: Text | Tokens) -> Question:
        """Token ids with a loss mask have a last reply, as has a text that went through the template. Others go on."""
        if isinstance(record, Text):
            suffix = self._encoder.prompt_suffix
            if suffix and suffix in record.text:
                prompt_length = record.text.rindex(suffix) + len(suffix)
                completion = Text(record.where, record.text, prompt_length, is_splittable=False)
                tokens = self._prompt_tokens(_with_completion(completion, _SOME_REPLY))
                reply_tokens = self._tokenizer(completion.completion, add_special_tokens=False)["input_ids"]
                return self._question(record.where, {"prompt": completion.prompt}, tokens, self._text(reply_tokens))
        documents = self._documents(record)
        tokens, reply_tokens = _split_at_last_reply(documents[-1]) if documents else ([], [])
        has_reply = isinstance(record, Tokens) and len(tokens) > 1
        if not has_reply:
            tokens, reply_tokens = tokens + reply_tokens, []
            if tokens[-1:] == [self._tokenizer.eos_token_id]:
                tokens.pop()
        prompt = record.text if isinstance(record, Text) else self._tokenizer.decode(tokens)
        return self._question(record.where, {"prompt": prompt}, tokens, self._text(reply_tokens))

    def _for_classifier(self, record: Record) -> Question:
        if isinstance(record, Chat) and record.plain_text and record.is_completion:
            record = LabelledText(record.where, record.plain_text.prompt, record.plain_text.completion.strip())
        if isinstance(record, Text):
            record = LabelledText(record.where, record.text, "")
        if not isinstance(record, LabelledText):
            problem = f"{record.where}: this model is a classifier, and the row is no text"
            raise UsageError(f"{escape_controls(problem)}. Name the column to classify in data.columns.text.")
        documents = self._documents(record)
        shown = {"prompt": record.text} | ({"expected": record.label} if record.label else {})
        return Question(str(record.where), shown, [documents[0].tokens.tolist() if documents else []])

    def _for_reward_model(self, record: Record) -> Question:
        answers = record.answers if isinstance(record, Answers) else [record]
        sequences = []
        for answer in answers:
            if isinstance(answer, LabelledText):
                answer = Text(answer.where, answer.text)
            documents = self._documents(self._as_tuned(answer) if isinstance(answer, Chat) else answer)
            if not documents:
                problem = f"{record.where}: this model gives rewards, and the row has no answer to score"
                raise UsageError(f"{escape_controls(problem)}. Add one, or remove the row.")
            sequences.append(documents[-1].tokens.tolist())
        first = answers[0]
        if isinstance(first, Chat):
            shown = _shown_prompt(first.messages[:-1])
        elif isinstance(first, Text | LabelledText):
            shown = {"prompt": first.prompt if isinstance(first, Text) and first.prompt else first.text}
        else:
            shown = {"prompt": self._tokenizer.decode(sequences[0])}
        return Question(str(record.where), shown | ({"expected": "chosen"} if len(answers) > 1 else {}), sequences)

    def _as_tuned(self, chat: Chat) -> Chat:
        """With the template's variables, and the system message if it has none."""
        chat = replace(chat, variables=self.variables | chat.variables)
        if not self._system or chat.messages[0]["role"] in _SYSTEM_ROLES:
            return chat
        messages = [{"role": "system", "content": self._system}, *chat.messages]
        trained_indices = [index + 1 for index in chat.trained_indices]
        return replace(chat, messages=messages, trained_indices=trained_indices, plain_text=None)

    def _question(self, where: Place, shown: dict[str, Any], tokens: list[int], reply: str) -> Question:
        opened_tags = thinking.opened_by(self._tokenizer.decode(tokens[-_TOKENS_OF_A_TAG:]))
        _, expected = split_reasoning(reply, opened_tags, is_whole=True)
        if expected.strip():
            shown = shown | {"expected": expected}
        return Question(str(where), shown, [tokens], opened_tags=list(opened_tags or ()))

    def _documents(self, record: Record) -> list[Document]:
        documents = []
        for encoded in self._encoder.encode([record], self.notes):
            self.prompting |= encoded.prompting
            documents += encoded.documents
        return documents

    def _prompt_tokens(self, text: Text) -> list[int]:
        return _split_at_last_reply(self._documents(text)[-1])[0]

    def _text(self, reply_tokens: list[int]) -> str:
        """A reply as the model's own would be shown: up to its stop token."""
        end = next((index for index, token in enumerate(reply_tokens) if token in self._stop_tokens), None)
        return str(self._tokenizer.decode(reply_tokens[:end], clean_up_tokenization_spaces=False))


def split_reasoning(text: str, opened_tags: thinking.Tags | None, *, is_whole: bool) -> tuple[str, str]:
    """A reply's reasoning and its answer. One that was cut off while it reasoned has no answer."""
    reply = thinking.split({"content": text}, opened_tags)
    if reply.tags is not None:
        return reply.reasoning.strip(), reply.answer.lstrip("\n")
    if not is_whole and (opened_tags or thinking.is_begun_by(text)):
        return text.strip(), ""
    return "", text


def _with_completion(text: Text, completion: str) -> Text:
    return replace(text, text=text.prompt + completion)


def _split_at_last_reply(document: Document) -> tuple[list[int], list[int]]:
    """The tokens before the last run of targets, and that run. With no target, all tokens are the prompt."""
    targets: Array = np.flatnonzero(document.loss_mask)
    if not len(targets):
        return document.tokens.tolist(), []
    end = targets[-1] + 1
    others = np.flatnonzero(~document.loss_mask[:end])
    start = others[-1] + 1 if len(others) else 0
    return document.tokens[:start].tolist(), document.tokens[start:end].tolist()


def _shown_prompt(history: list[Message]) -> dict[str, Any]:
    """One question is shown as its text, with any system message beside it."""
    messages = [message | {"content": message["content"].replace(IMAGE_MARK, "<image>")} for message in history]
    roles = [message["role"] for message in messages]
    if roles == ["user"]:
        return {"prompt": messages[0]["content"]}
    if roles == ["system", "user"]:
        return {"prompt": messages[1]["content"], "system": messages[0]["content"]}
    return {"prompt": messages}


def _image_chat(chat: Chat) -> dict[str, Any]:
    """The chat as `generate` takes it: each image is a part, with its path or its content."""
    images = iter(chat.images)
    messages = []
    for message in chat.messages:
        if IMAGE_MARK not in message["content"]:
            messages.append(message)
            continue
        parts = parts_of(message["content"])
        for part in parts:
            if part["type"] == "image":
                image = next(images)
                part |= (
                    {"base64": base64.b64encode(image).decode()} if isinstance(image, bytes) else {"path": str(image)}
                )
        messages.append(message | {"content": parts})
    return {"messages": messages, "variables": chat.variables | ({"tools": chat.tools} if chat.tools else {})}
