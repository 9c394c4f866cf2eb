"""Turns records into documents: their tokens, and which of them are trained."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright_layers.generation.texts import opening_tokens
from meshwright_train.finetune.data import tokenizing
from meshwright_train.finetune.data.chats import ChatFormat, Turn
from meshwright_train.finetune.data.options import DataOptions
from meshwright_train.finetune.data.prompting import Prompting
from meshwright_train.finetune.data.records import Chat, Notes, Place, Record, Text, Tokens, TokenStream
from meshwright_train.finetune.data.tokenizing import Span, Spanned, Tokenized


@dataclass(frozen=True)
class Document:
    """In a row, its first token is never trained: nothing of its own document comes before it."""

    tokens: Array
    trained: Array


class Encoded(NamedTuple):
    """The documents of one row of a file, of any length. There may be none."""

    where: Place
    documents: list[Document]
    #: Whether they are split over rows, and not cut.
    is_whole: bool
    #: Whether the last one goes on in the next record.
    is_open: bool = False
    prompting: Prompting = Prompting()


class Encoder:
    """Turns records into documents. It is sent to the processes that tokenize.

    Args:
        tokenizer: A tokenizer of transformers.
        template: The chat template that replaces the tokenizer's own, if any.
        vocab: How many embeddings the model has.
        options: The plan's [data], for `chat` and `template_variables`.
    """

    def __init__(self, tokenizer: Any, template: str | None, vocab: int, options: DataOptions | None = None) -> None:
        options = options or DataOptions()
        self._tokenizer = tokenizer
        self._template = template
        self._vocab = vocab
        self._wants_chat = options.chat
        self.variables = dict(options.template_variables)
        self._chats = ChatFormat(tokenizer, template, self.variables)
        self._opening = opening_tokens(tokenizer)
        self._eos = tokenizer.eos_token_id

    def stamp(self) -> str:
        """Changes with the tokens that it gives."""
        tokenizer = self._tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        settings = type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.split_special_tokens, self._opening
        templates = tokenizer.chat_template, self._template, self._wants_chat, self.variables
        return hashlib.sha256(repr((rules, settings, templates, self._vocab)).encode()).hexdigest()

    def encode(self, records: Sequence[Record], notes: Notes) -> Iterator[Encoded]:
        """The documents of each record.

        Args:
            records: A batch of them.
            notes: Told of what is passed over.
        """
        records = list(map(self._in_its_form, records))
        texts = [_texts(record) for record in records]
        tokenized = tokenizing.with_spans(self._tokenizer, list(itertools.chain(*texts)))
        for record, own in zip(records, texts, strict=True):
            found = list(itertools.islice(tokenized, len(own)))
            for encoded in self._assemble(record, found, notes):
                for tokens in (document.tokens for document in encoded.documents if len(document.tokens)):
                    if not 0 <= tokens.min() <= tokens.max() < self._vocab:
                        raise UsageError(
                            f"{encoded.where} gives the token {tokens.min() if tokens.min() < 0 else tokens.max()}, "
                            f"which the model, with its {self._vocab} embeddings, lacks. Check the tokenizer."
                        )
                yield encoded

    def _in_its_form(self, record: Record) -> Record:
        """A row that can be a chat or a text becomes one of them."""
        is_chat = self._chats.exists if self._wants_chat is None else self._wants_chat
        if isinstance(record, Chat) and record.plain and not is_chat:
            record = record.plain
        if not isinstance(record, Text) or record.after:
            return record
        eos = self._tokenizer.eos_token or ""
        trimmed = record.text.rstrip()
        if not record.whole and not trimmed[record.start :].removesuffix(eos).strip():
            return Text(record.where, "")
        return replace(record, text=trimmed) if eos and trimmed.endswith(eos) else record

    def _assemble(self, record: Record, found: list[Tokenized], notes: Notes) -> Iterator[Encoded]:
        if isinstance(record, TokenStream):
            yield from map(self._with_prompting, self._split_stream(record))
        elif isinstance(record, Tokens):
            trained = np.ones(len(record.ids), bool) if record.trained is None else record.trained
            split = map(Document, np.split(record.ids, record.starts), np.split(trained, record.starts))
            yield self._with_prompting(Encoded(record.where, list(split), is_whole=record.trained is None))
        elif isinstance(record, Chat):
            yield self._chat(record, notes)
        elif not record.whole:
            yield Encoded(record.where, [self._completion(record)], is_whole=False)
        else:
            documents = [self._enclosed(record, ids, spans) for ids, spans in found]
            encoded = Encoded(record.where, documents, is_whole=True, is_open=bool(record.after))
            yield encoded if self._wants_chat is False else self._with_prompting(encoded)

    @cached_property
    def _sign_ids(self) -> tuple[list[int], int]:
        """The special tokens of the template's prompts, and the one that ends a reply, or -1."""
        signs = self._chats.signs
        to_ids = self._tokenizer.convert_tokens_to_ids
        return to_ids(list(signs.tokens)), to_ids(signs.end) if signs.end else -1

    def _with_prompting(self, encoded: Encoded) -> Encoded:
        """Text or ids that have the template's special tokens are chats that were rendered beforehand."""
        marks, end = self._sign_ids
        if not any(mark in document.tokens for document in encoded.documents for mark in marks):
            return encoded
        ends = [end] if any(end in document.tokens[document.trained] for document in encoded.documents) else []
        return encoded._replace(prompting=Prompting(True, None, self.variables, frozenset(ends)))

    def _chat(self, chat: Chat, notes: Notes) -> Encoded:
        row = chat.plain if chat.is_completion and self._wants_chat is None else None
        if row and self._chats.is_rendered(row.text[: row.start]):
            documents, ends = self._joined(self._chats.rendered_turns(row))
            documents = list(map(self._opened, documents))
            chat = replace(chat, variables=self.variables)
        else:  # It gets no BOS but the template's, as at inference.
            chat = self._chats.cleaned(chat, notes)
            documents, ends = self._joined(self._chats.turns(chat))
        prompting = Prompting.of_chat(chat, ends) if documents else Prompting()
        return Encoded(chat.where, documents, is_whole=False, prompting=prompting)

    def _joined(self, turns: Iterable[Turn]) -> tuple[list[Document], frozenset[int]]:
        """The documents and their replies' last ids. Turns share one while each prompt begins with all its tokens."""
        tokenizer = self._tokenizer
        documents: list[list[tuple[Array, bool]]] = []
        ends: set[int] = set()
        text = rest = ""
        can_go_on = False

        def finish() -> None:
            if rest and (ids := tokenizing.following(tokenizer, text, rest)) is not None:
                documents[-1].append((ids, False))

        for turn in turns:
            goes_on = can_go_on and turn.prompt.startswith(text)
            prompt = tokenizing.following(tokenizer, text, turn.prompt[len(text) :]) if goes_on else None
            if prompt is None:
                finish()
                documents.append([])
                prompt = tokenizing.ids_of(tokenizer, turn.prompt)
            reply = tokenizing.following(tokenizer, turn.prompt, turn.reply)
            # Where a token would reach across the join, later prompts have that one, and this turn must not.
            can_go_on = reply is not None
            reply = tokenizing.apart(tokenizer, turn.reply) if reply is None else reply
            documents[-1] += [(prompt, False), (reply, True)]
            ends.update(reply[-1:].tolist() if turn.end else ())
            text = turn.prompt + turn.reply
            rest = turn.rest
        finish()
        return list(map(_of_pieces, documents)), frozenset(ends)

    def _opened(self, document: Document) -> Document:
        """With one BOS, if the tokenizer gives a text one."""
        if document.tokens[: len(self._opening)].tolist() == self._opening:
            return document
        opening = np.array(self._opening, np.int32)
        return Document(np.append(opening, document.tokens), np.append(np.zeros(len(opening), bool), document.trained))

    def _completion(self, row: Text) -> Document:
        """The prompt has the tokens that it has alone, as at inference."""
        prompt = row.text[: row.start]
        completion = row.text[row.start :]
        before = tokenizing.ids_of(self._tokenizer, prompt)
        after = tokenizing.following(self._tokenizer, prompt, completion)
        after = tokenizing.apart(self._tokenizer, completion) if after is None else after
        ids = np.concatenate([before, after])
        return self._enclosed(row, ids, [(len(before), len(ids))])

    def _enclosed(self, text: Text, ids: Array, spans: list[Span]) -> Document:
        """With one BOS and one EOS, also where the text brings its own."""
        start = spans[0][0]
        if text.before or text.after:
            ids = ids[start : spans[1][0] if text.after else None]
            start = 0
        if not (text.after or self._eos is None or ids[start:][-1:].tolist() == [self._eos]):
            ids = np.append(ids, np.int32(self._eos))
        document = _of_pieces([(ids[:start], False), (ids[start:], True)])
        if text.before:
            return document
        return self._opened(document)

    def _split_stream(self, part: TokenStream) -> Iterator[Encoded]:
        ends = (np.flatnonzero(part.ids == self._eos) + 1).tolist()
        for start, end in itertools.pairwise(dict.fromkeys([0, *ends, len(part.ids)])):
            where = part.where._replace(number=part.where.number + start)
            ids = part.ids[start:end]
            is_open = not part.is_last and ids[-1] != self._eos
            yield Encoded(where, [Document(ids, np.ones(len(ids), bool))], is_whole=True, is_open=is_open)


def _texts(record: Record) -> list[Spanned]:
    if not isinstance(record, Text) or not record.whole or not record.text:
        return []
    text = record.before + record.text
    start = len(record.before)
    # A token across the join of two parts goes with the second, so the first ends where that one starts.
    return [(text + record.after, [(start, len(text))] + [(len(text), len(text))] * bool(record.after))]


def _of_pieces(pieces: list[tuple[Array, bool]]) -> Document:
    """Each piece is some tokens, and whether they are trained."""
    tokens = np.concatenate([ids for ids, _ in pieces])
    return Document(tokens, np.concatenate([np.full(len(ids), is_trained) for ids, is_trained in pieces]))
