"""Asking the question of each chunk (map), and combining the chunks' answers into one (reduce)."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

from longreach_cli.asking.chunking import split_into_chunks
from longreach_cli.asking.citations import SentenceIndex
from longreach_cli.asking.documents import Documents, Excerpt, Span
from longreach_cli.errors import CommandError
from longreach_cli.http_client import ApiClient, Delta, Json, reply_text

# Takes replies, a stage's name and the number of replies, and yields the replies.
type ShowProgress = Callable[[Iterable[str], str, int], Iterable[str]]

_WHOLE_TEXT_SUFFIX = "\n\nAnswer from the text above.\nQuestion: {question}"
_CHUNK_SUFFIX = "\n\nAnswer briefly from the text above.\nQuestion: {question}"
_REDUCE_PROMPT = (
    "First impressions from parts of a text, which may be wrong:\n{answers}\n\nPassages:\n{passages}\n\n"
    "Answer briefly from the above, trusting the passages most.\nQuestion: {question}"
)
_NO_THINKING: Json = {"chat_template_kwargs": {"enable_thinking": False}}  # it would use up a short reply

_MAX_NOTE_TOKENS = 1024
_NOTE_SEPARATOR_TOKENS = 4
_CONFIDENT_SUPPORT = 0.4  # a sentence with this much seems to answer the question outright
_WEAK_SUPPORT = 0.5  # as a fraction of the best note's support


class _Note(NamedTuple):
    """An intermediate answer, and the sentence that best supports it."""

    sentence: Span
    answer: str


@dataclass(frozen=True)
class Source:
    quote: Excerpt
    chunk_answer: str  # the answer from the chunk that holds the quote
    support: float  # for the final answer, from 0 to 1


class MapReduce:
    """Answers one question about the documents.

    The text in a prompt may take three quarters of the window, and the question and the answer an eighth
    each. A text that is longer than that is split into chunks of half the window.
    """

    def __init__(
        self,
        client: ApiClient,
        documents: Documents,
        question: str,
        chunk_tokens: int | None,
        concurrency: int,
        show_progress: ShowProgress,
    ) -> None:
        self._client, self._documents, self._question = client, documents, question
        self._concurrency, self._show_progress = concurrency, show_progress
        window = _usable_window(client, chunk_tokens)
        self._max_text_tokens = window * 3 // 4
        self._max_question_tokens = self._max_answer_tokens = window // 8
        question_tokens = client.count_tokens(_CHUNK_SUFFIX.format(question=question))
        if question_tokens > self._max_question_tokens:
            raise CommandError(
                f"The question takes {question_tokens:,} tokens, "
                f"but there is room for {self._max_question_tokens:,}."
            )
        if self._fits_whole(chunk_tokens or self._max_text_tokens):
            self._chunks = [(0, len(documents.text))]
        else:
            self._chunks = list(
                split_into_chunks(documents.text, chunk_tokens or window // 2, self._count_tokens)
            )
        self._index = SentenceIndex(documents.text, question)
        self._chunk_notes: list[_Note] = []

    def stream_answer(self) -> Iterator[Delta]:
        if len(self._chunks) == 1:
            prompt = self._chunk_text(self._chunks[0]) + _WHOLE_TEXT_SUFFIX.format(question=self._question)
        else:
            self._chunk_notes = self._map()
            prompt = self._reduce_prompt(self._reduce(self._chunk_notes))
        return self._client.stream_chat(prompt, max_tokens=self._max_answer_tokens, **_NO_THINKING)

    def sources(self, answer: str) -> list[Source]:
        """One source for each chunk, with the best support for the final answer first."""
        notes = self._chunk_notes or [self._note(self._index.sentences_in(self._chunks[0]), answer)]
        support = self._index.support([note.sentence for note in notes], answer)
        sources = (Source(self._quote(note), note.answer, support[note.sentence]) for note in notes)
        return sorted(sources, key=lambda source: -source.support)

    def _fits_whole(self, max_tokens: int) -> bool:
        """A server may refuse to count a very long text, so first see how far one chunk reaches."""
        text = self._documents.text
        _, first_chunk_stop = next(split_into_chunks(text, max_tokens, self._count_tokens))
        return 2 * first_chunk_stop >= len(text) and self._count_tokens((0, len(text))) <= max_tokens

    def _map(self) -> list[_Note]:
        suffix = _CHUNK_SUFFIX.format(question=self._question)
        answers = self._ask_all([self._chunk_text(chunk) + suffix for chunk in self._chunks], "Reading")
        return [
            self._note(self._index.sentences_in(chunk), answer)
            for chunk, answer in zip(self._chunks, answers, strict=True)
        ]

    def _reduce(self, notes: list[_Note]) -> list[_Note]:
        """Merge groups of notes, in rounds, until they all fit one prompt."""
        while True:
            notes = self._drop_weak_answers(notes)
            groups = self._group_by_prompt(notes)
            if len(groups) <= 1:
                return notes
            answers = self._ask_all([self._reduce_prompt(group) for group in groups], "Combining")
            notes = [
                self._note([note.sentence for note in group], answer)
                for group, answer in zip(groups, answers, strict=True)
            ]

    def _drop_weak_answers(self, notes: list[_Note]) -> list[_Note]:
        """If one note is well supported, move it last, and keep only the sentences of much weaker ones.

        A small model invents an answer for every chunk, and those would outvote the one that it found.
        """
        support = {note: self._index.support([note.sentence], note.answer)[note.sentence] for note in notes}
        best = max(support.values())
        if best < _CONFIDENT_SUPPORT:
            return notes
        return [
            note if support[note] >= _WEAK_SUPPORT * best else note._replace(answer="")
            for note in sorted(notes, key=support.__getitem__)
        ]

    def _group_by_prompt(self, notes: list[_Note]) -> list[list[_Note]]:
        """Split the notes into consecutive groups that each fit one prompt."""
        overhead = self._client.count_tokens(self._reduce_prompt([]))
        groups: list[list[_Note]] = []
        tokens_left = 0
        for note in notes:
            tokens = (
                self._client.count_tokens(self._reduce_prompt([note])) - overhead + _NOTE_SEPARATOR_TOKENS
            )
            if tokens > tokens_left:
                groups.append([])
                tokens_left = self._max_text_tokens + self._max_question_tokens - overhead
            groups[-1].append(note)
            tokens_left -= tokens
        if len(groups) == len(notes) > 1:
            raise CommandError(
                "The model's window is too small to hold two answers, so none can be combined."
            )
        return groups

    def _ask_all(self, prompts: list[str], stage: str) -> list[str]:
        max_tokens = min(self._max_answer_tokens // 8, _MAX_NOTE_TOKENS)

        def ask(prompt: str) -> str:
            reply = self._client.complete(prompt, max_tokens=max_tokens, **_NO_THINKING)
            return reply_text(reply, reasoning_remedy="Serve one that can answer without it.").strip()

        # Unlike an executor's threads, these are daemons, so Ctrl-C does not wait for them.
        with ThreadPool(min(self._concurrency, len(prompts))) as pool:
            return list(self._show_progress(pool.imap(ask, prompts), stage, len(prompts)))

    def _note(self, candidates: list[Span], answer: str) -> _Note:
        return _Note(self._index.best(candidates, answer), answer)

    def _quote(self, note: _Note) -> Excerpt:
        return self._documents.excerpts(note.sentence)[0]

    def _reduce_prompt(self, notes: list[_Note]) -> str:
        answers = dict.fromkeys(note.answer for note in notes if note.answer)
        quotes = dict.fromkeys(map(self._quote, notes))
        return _REDUCE_PROMPT.format(
            answers="\n".join(answers),
            passages="\n\n".join(f"{quote.one_line} ({quote.location})" for quote in quotes),
            question=self._question,
        )

    def _chunk_text(self, chunk: Span) -> str:
        return "\n\n".join(f"File: {part.file}\n\n{part.text}" for part in self._documents.excerpts(chunk))

    def _count_tokens(self, chunk: Span) -> int:
        return self._client.count_tokens(
            self._chunk_text(chunk) or "."
        )  # a server may refuse an empty prompt


def _usable_window(client: ApiClient, chunk_tokens: int | None) -> int:
    """The model's window within the server's limit, or more if `--chunk-tokens` needs it."""
    window = min(filter(None, (client.window, client.limit)), default=0)
    if not (window or chunk_tokens):
        raise CommandError(
            f"The server lists no limit for {client.model}. Check --model, or give --chunk-tokens."
        )
    window = max(window, (chunk_tokens or 0) * 4 // 3)
    if client.limit and window > client.limit:
        raise CommandError(f"--chunk-tokens may be at most {client.limit * 3 // 4:,} on this server.")
    return window
