"""Encodes records as documents: token ids with a loss mask."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright_layers.generation.texts import opening_tokens
from meshwright_layers.hf.tokenizer_facts import TokenizerFacts
from meshwright_train.finetune.data import tokenizing
from meshwright_train.finetune.data.chat_images import PLACEHOLDER
from meshwright_train.finetune.data.chat_tokens import TokenRun, tokenize_turns
from meshwright_train.finetune.data.chats import ChatRenderer
from meshwright_train.finetune.data.document_images import DocumentImages
from meshwright_train.finetune.data.image_tokens import ChatImages, ImageEncoder, ImagesFoundError
from meshwright_train.finetune.data.options import DataOptions
from meshwright_train.finetune.data.prompting import Prompting
from meshwright_train.finetune.data.records import (
    Answers,
    Chat,
    LabelledText,
    Notes,
    Place,
    Record,
    Text,
    Tokens,
    TokenStream,
)
from meshwright_train.finetune.data.tokenizing import IdsWithSpans, TextWithSpans


@dataclass(frozen=True)
class Document:
    """Token ids that attend to one another, their loss mask, and the images that some of them stand for.

    In a sequence, the first token is never trained: nothing of its own document comes before it.
    """

    tokens: Array
    loss_mask: Array
    images: DocumentImages | None = None


class Encoded(NamedTuple):
    """The documents of one record.

    Attributes:
        where: The record's place.
        documents: Its documents, of any length. There may be none.
        is_splittable: Whether a long one is split over several sequences, and not truncated.
        continues: Whether the last one goes on in the next record.
        prompting: How to prompt a model that is trained on them.
        answers: For a pair, which answer each document is of. A template may make several documents of one.
        label: The record's label, if it has one.
        is_prompt: Whether its targets are still to be sampled.
    """

    where: Place
    documents: list[Document]
    is_splittable: bool
    continues: bool = False
    prompting: Prompting = Prompting()
    answers: tuple[int, ...] = ()
    label: str | None = None
    is_prompt: bool = False

    @property
    def has_target(self) -> bool:
        """A splittable document may be the last chunk of a longer one, and so counts even with a single token."""
        start = 0 if self.is_splittable else 1
        needs_no_mask = self.is_prompt or (self.label is not None and bool(self.documents))
        return self.continues or needs_no_mask or any(document.loss_mask[start:].any() for document in self.documents)


@dataclass(frozen=True)
class EncoderRecipe:
    """An encoder that is made only if a source's tokens are not in the cache.

    Attributes:
        open_tokenizer: Gives the tokenizer.
        tokenizer_digest: That of its `TokenizerFacts`.
        template: This and the rest are as in `Encoder`.
    """

    open_tokenizer: Callable[[], Any]
    tokenizer_digest: str
    template: str | None
    vocab_size: int
    options: DataOptions
    images: ImageEncoder | None

    def stamp(self) -> object:
        """That of the encoder."""
        return _stamp(self.tokenizer_digest, self.template, self.vocab_size, self.options, self.images)

    @cached_property
    def encoder(self) -> "Encoder":
        return Encoder(self.open_tokenizer(), self.template, self.vocab_size, self.options, self.images)


class Encoder:
    """Tokenizes records, and gives them their loss masks. It is pickled, for the processes that tokenize.

    Args:
        tokenizer: A tokenizer of transformers.
        template: The chat template that replaces the tokenizer's own, if any.
        vocab_size: How many embeddings the model has.
        options: The plan's [data], for `chat` and `template_variables`.
        images: Without it, a record that has images raises `ImagesFoundError`.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: str | None,
        vocab_size: int,
        options: DataOptions | None = None,
        images: ImageEncoder | None = None,
    ) -> None:
        options = options or DataOptions()
        self._tokenizer = tokenizer
        self._template = template
        self._vocab_size = vocab_size
        self._options = options
        self._wants_chat = options.chat
        self.variables = dict(options.template_variables)
        self.images = images
        image_template = None if images is None else images.processing.template
        self._renderer = ChatRenderer(tokenizer, template, self.variables, image_template)
        self._bos_ids = opening_tokens(tokenizer)
        self._eos_id = tokenizer.eos_token_id

    def stamp(self) -> object:
        """For the cache key. It changes whenever the tokens could."""
        digest = TokenizerFacts.of(self._tokenizer).digest
        return _stamp(digest, self._template, self._vocab_size, self._options, self.images)

    def encode(self, records: Sequence[Record], notes: Notes) -> Iterator[Encoded]:
        """Encode records, in their order.

        Args:
            records: A batch of them. Its plain texts go through the tokenizer in one call.
            notes: Told of what is skipped.
        """
        records = list(map(self._resolve, records))
        texts = list(map(_text_to_batch, records))
        tokenized_texts = self._tokenize_texts([text for text in texts if text is not None])
        for record, text in zip(records, texts, strict=True):
            tokenized = None if text is None else next(tokenized_texts)
            for encoded in self._encode_record(record, tokenized, notes):
                self._check_vocabulary(encoded)
                yield encoded

    @property
    def prompt_suffix(self) -> str:
        """What the chat template writes between a user's words and the reply, if that has a special token."""
        markers = self._renderer.markers
        return markers.prompt_suffix if any(token in markers.prompt_suffix for token in markers.prompt_tokens) else ""

    def _tokenize_texts(self, texts: list[TextWithSpans]) -> Iterator[IdsWithSpans]:
        """Only a chunk with margins needs to know where each token lies."""
        are_whole = [spans == [(0, len(text))] for text, spans in texts]
        whole = [text for text, _ in itertools.compress(texts, are_whole)]
        whole_texts = iter(tokenizing.encode_all(self._tokenizer, whole))
        chunks = [text for text, is_whole in zip(texts, are_whole, strict=True) if not is_whole]
        tokenized_chunks = tokenizing.encode_with_spans(self._tokenizer, chunks)
        for is_whole in are_whole:
            if is_whole:
                ids = next(whole_texts)
                yield ids, [(0, len(ids))]
            else:
                yield next(tokenized_chunks)

    def _resolve(self, record: Record) -> Record:
        """Decide between a chat and plain text, empty a text without a completion, and trim one after its own EOS."""
        if isinstance(record, Chat) and self.images is not None:
            self.images.refuse_placeholder(record)
        if isinstance(record, Chat) and record.images:
            return self._as_chat(record)
        uses_template = self._renderer.has_template if self._wants_chat is None else self._wants_chat
        if isinstance(record, Chat) and record.plain_text and not uses_template:
            record = record.plain_text
        if not isinstance(record, Text) or record.margin_after:
            return record
        eos = self._tokenizer.eos_token or ""
        trimmed = record.text.rstrip()
        if not record.is_splittable and not trimmed[record.prompt_length :].removesuffix(eos).strip():
            return Text(record.where, "")
        if eos and trimmed.endswith(eos):
            return replace(record, text=trimmed)
        return record

    def _as_chat(self, chat: Chat) -> Chat:
        """A record with images is never plain text, since it is the chat template that places them."""
        if self.images is None:
            raise ImagesFoundError(str(chat.where))
        if chat.plain_text and self._wants_chat is False:
            raise UsageError(f"{chat.where}: it has images, which the chat template places. Remove data.chat = false.")
        if chat.plain_text and chat.is_completion and self._wants_chat is None:
            prompt = chat.plain_text.prompt.replace(PLACEHOLDER, "")
            if self._renderer.is_rendered(prompt):
                raise UsageError(
                    f"{chat.where}: its prompt has been through the chat template, which has to place its images. "
                    "Give the user's words alone."
                )
        return replace(chat, plain_text=None)

    def _check_vocabulary(self, encoded: Encoded) -> None:
        for document in encoded.documents:
            tokens = document.tokens
            if self.images is not None:
                self.images.refuse_stray_token(encoded.where, tokens, document.images)
            if len(tokens) and not 0 <= tokens.min() <= tokens.max() < self._vocab_size:
                unknown = tokens.min() if tokens.min() < 0 else tokens.max()
                raise UsageError(
                    f"{encoded.where} gives the token {unknown}, "
                    f"which the model, with its {self._vocab_size} embeddings, lacks. Check the tokenizer."
                )

    def _encode_record(self, record: Record, tokenized: IdsWithSpans | None, notes: Notes) -> Iterator[Encoded]:
        if isinstance(record, TokenStream):
            yield from map(self._detect_prerendered_chat, self._split_at_eos(record))
        elif isinstance(record, Tokens):
            yield self._detect_prerendered_chat(_split_at_starts(record))
        elif isinstance(record, Chat):
            yield self._encode_chat(record, notes)
        elif isinstance(record, Answers):
            yield self._encode_answers(record, notes)
        elif isinstance(record, LabelledText):
            yield self._encode_labelled_text(record)
        elif record.is_splittable:
            yield self._encode_text(record, tokenized)
        else:
            yield self._encode_completion(record)

    @cached_property
    def _marker_ids(self) -> tuple[list[int], int]:
        """The special tokens of the template's prompts, and the one that ends a reply, or -1."""
        markers = self._renderer.markers
        to_ids = self._tokenizer.convert_tokens_to_ids
        prompt_ids = to_ids(list(markers.prompt_tokens))
        end_id = to_ids(markers.end_token) if markers.end_token else -1
        return prompt_ids, end_id

    def _detect_prerendered_chat(self, encoded: Encoded) -> Encoded:
        """Text or ids that have the template's special tokens are chats that were rendered beforehand."""
        prompt_ids, end_id = self._marker_ids
        if not any(prompt_id in document.tokens for document in encoded.documents for prompt_id in prompt_ids):
            return encoded
        trains_end = any(end_id in document.tokens[document.loss_mask] for document in encoded.documents)
        end_ids = frozenset([end_id] if trains_end else [])
        return encoded._replace(prompting=Prompting(has_chats=True, variables=self.variables, end_tokens=end_ids))

    def _encode_chat(self, chat: Chat, notes: Notes) -> Encoded:
        plain_text = chat.plain_text if chat.is_completion and self._wants_chat is None else None
        if plain_text and self._renderer.is_rendered(plain_text.prompt):
            document_runs, end_ids = tokenize_turns(self._tokenizer, self._renderer.prerendered_turns(plain_text))
            documents = [self._with_bos(_concatenate(runs)) for runs in document_runs]
            chat = replace(chat, variables=self.variables)
        elif chat.images and self.images is not None:
            chat = self._renderer.clean(chat, notes)
            images = ChatImages(self.images, chat)
            document_runs, end_ids = tokenize_turns(self._tokenizer, self._renderer.turns(chat), images.tokenize_prompt)
            documents = [replace(_concatenate(runs), images=images.of_document(runs)) for runs in document_runs]
        else:  # It gets no BOS but the template's, as at inference.
            chat = self._renderer.clean(chat, notes)
            document_runs, end_ids = tokenize_turns(self._tokenizer, self._renderer.turns(chat))
            documents = [_concatenate(runs) for runs in document_runs]
        prompting = Prompting.of_chat(chat, end_ids) if documents else Prompting()
        return Encoded(chat.where, documents, is_splittable=False, prompting=prompting)

    def _encode_answers(self, record: Answers, notes: Notes) -> Encoded:
        """Each answer has the tokens and targets that SFT would give it. If one has none, there are no documents."""
        documents: list[Document] = []
        answers: list[int] = []
        prompting = Prompting()
        for index, answer in enumerate(record.answers):
            (encoded,) = self._encode_record(self._resolve(answer), None, notes)
            if not encoded.has_target:
                return Encoded(record.where, [], is_splittable=False)
            documents += encoded.documents
            answers += [index] * len(encoded.documents)
            prompting |= encoded.prompting
        return Encoded(
            record.where,
            documents,
            is_splittable=False,
            prompting=prompting,
            answers=tuple(answers),
            label=record.label,
        )

    def _encode_labelled_text(self, record: LabelledText) -> Encoded:
        """With the special tokens that the tokenizer adds by itself, as it does when the classifier is used."""
        documents = []
        if record.text.strip():
            tokens = np.array(self._tokenizer(record.text, verbose=False)["input_ids"], np.int32)
            documents.append(Document(tokens, np.zeros(len(tokens), bool)))
        return Encoded(record.where, documents, is_splittable=False, label=record.label)

    def _encode_completion(self, record: Text) -> Encoded:
        """The prompt has the tokens that it has alone, as at inference."""
        prompt = record.prompt
        prompt_ids = tokenizing.encode(self._tokenizer, prompt)
        completion_ids = tokenizing.encode_continuation(self._tokenizer, prompt, record.completion)
        if completion_ids is None:
            completion_ids = tokenizing.encode_detached(self._tokenizer, record.completion)
        document = self._text_document(record, np.concatenate([prompt_ids, completion_ids]), len(prompt_ids))
        return Encoded(record.where, [document], is_splittable=False)

    def _encode_text(self, record: Text, tokenized: IdsWithSpans | None) -> Encoded:
        documents = []
        if tokenized is not None:
            ids, spans = tokenized
            start = spans[0][0]
            if record.margin_before or record.margin_after:  # The margins' tokens belong to other chunks.
                end = spans[1][0] if record.margin_after else len(ids)
                ids = ids[start:end]
                start = 0
            documents.append(self._text_document(record, ids, start))
        encoded = Encoded(record.where, documents, is_splittable=True, continues=bool(record.margin_after))
        return encoded if self._wants_chat is False else self._detect_prerendered_chat(encoded)

    def _text_document(self, record: Text, ids: Array, first_trained: int) -> Document:
        """With one BOS and one EOS around all its chunks, also where the text brings its own."""
        has_eos = ids[first_trained:][-1:].tolist() == [self._eos_id]
        if self._eos_id is not None and not has_eos and not record.margin_after:
            ids = np.append(ids, np.int32(self._eos_id))
        document = _concatenate(
            [TokenRun(ids[:first_trained], is_trained=False), TokenRun(ids[first_trained:], is_trained=True)]
        )
        return document if record.margin_before else self._with_bos(document)

    def _with_bos(self, document: Document) -> Document:
        """With one BOS, if the tokenizer gives a text one."""
        if document.tokens[: len(self._bos_ids)].tolist() == self._bos_ids:
            return document
        tokens = np.append(np.array(self._bos_ids, np.int32), document.tokens)
        loss_mask = np.append(np.zeros(len(self._bos_ids), bool), document.loss_mask)
        return Document(tokens, loss_mask)

    def _split_at_eos(self, chunk: TokenStream) -> Iterator[Encoded]:
        ends = (np.flatnonzero(chunk.ids == self._eos_id) + 1).tolist()
        distinct_bounds = dict.fromkeys([0, *ends, len(chunk.ids)])
        for start, end in itertools.pairwise(distinct_bounds):
            where = chunk.where._replace(number=chunk.where.number + start)
            ids = chunk.ids[start:end]
            continues = not chunk.is_last and ids[-1] != self._eos_id
            yield Encoded(where, [Document(ids, np.ones(len(ids), bool))], is_splittable=True, continues=continues)


def _stamp(
    tokenizer_digest: str, template: str | None, vocab_size: int, options: DataOptions, images: ImageEncoder | None
) -> object:
    image_stamp = None if images is None else (images.processing.stamp(), images.image_token)
    return tokenizer_digest, template, options.chat, dict(options.template_variables), vocab_size, image_stamp


def _text_to_batch(record: Record) -> TextWithSpans | None:
    """A plain text within its margins, with its own span and that at which the next chunk starts. None for the rest."""
    if not isinstance(record, Text) or not record.is_splittable or not record.text:
        return None
    start = len(record.margin_before)
    end = start + len(record.text)
    spans = [(start, end)]
    if record.margin_after:
        # A token across the boundary of two chunks goes with the second, so the first ends where that one starts.
        spans.append((end, end))
    return record.margin_before + record.text + record.margin_after, spans


def _split_at_starts(record: Tokens) -> Encoded:
    loss_mask = np.ones(len(record.ids), bool) if record.loss_mask is None else record.loss_mask
    documents = list(map(Document, np.split(record.ids, record.starts), np.split(loss_mask, record.starts)))
    return Encoded(record.where, documents, is_splittable=record.loss_mask is None)


def _concatenate(runs: list[TokenRun]) -> Document:
    tokens = np.concatenate([run.ids for run in runs])
    loss_mask = np.concatenate([np.full(len(run.ids), run.is_trained) for run in runs])
    return Document(tokens, loss_mask)
