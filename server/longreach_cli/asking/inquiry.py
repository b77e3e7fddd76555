"""Asking each chunk, and combining the answers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

from longreach_cli.asking.chunks import split
from longreach_cli.asking.documents import Excerpt, Shelf, Span
from longreach_cli.asking.evidence import Evidence
from longreach_cli.http_client import CommandError, Json, Remote, text_of

# It passes replies on, given a stage and their number.
Watch = Callable[[Iterable[str], str, int], Iterable[str]]

_ASK_WHOLE = "\n\nAnswer from the text above.\nQuestion: {}"
_ASK_CHUNK = "\n\nAnswer briefly from the text above.\nQuestion: {}"
_COMBINE = (
    "First impressions from parts of a text, which may be wrong:\n{}\n\nPassages:\n{}\n\n"
    "Answer briefly from the above, trusting the passages most.\nQuestion: {}"
)
_DIRECT = 0.4  # the support of a sentence that seems to answer the question outright
_WEAK = 0.5  # of the best note's support
_NO_THINKING: Json = {"chat_template_kwargs": {"enable_thinking": False}}  # it would use up a short reply


class _Note(NamedTuple):
    sentence: Span
    answer: str


@dataclass(frozen=True)
class Source:
    quote: Excerpt
    answer: str  # what the chunk around it gave
    support: float  # for the final answer, from 0 to 1


class Inquiry:
    """Of a window, a chunk takes half, and the question and a reply may each take an eighth."""

    def __init__(
        self,
        remote: Remote,
        shelf: Shelf,
        question: str,
        chunk_tokens: int | None,
        concurrency: int,
        watch: Watch,
    ) -> None:
        window = min(filter(None, (remote.window, remote.limit)), default=0)
        if not (window or chunk_tokens):
            raise CommandError(
                f"The server lists no limit for {remote.model}. Check --model, or give --chunk-tokens."
            )
        window = max(window, (chunk_tokens or 0) * 4 // 3)
        if remote.limit and window > remote.limit:
            raise CommandError(f"--chunk-tokens may be at most {remote.limit * 3 // 4:,} on this server.")
        self._remote, self._shelf, self._question, self._watch = remote, shelf, question, watch
        self._room, self._reply, self._concurrency = window * 3 // 4, window // 8, concurrency
        if (asked := remote.count(_ASK_CHUNK.format(question))) > self._reply:
            raise CommandError(f"The question takes {asked:,} tokens, but there is room for {self._reply:,}.")
        room, whole = chunk_tokens or self._room, (0, len(shelf.text))
        _, reached = next(split(shelf.text, room, self._count))  # a text far too long may not be counted
        fits = 2 * reached >= len(shelf.text) and self._count(whole) <= room
        self.chunks = [whole] if fits else list(split(shelf.text, chunk_tokens or window // 2, self._count))
        self._evidence = Evidence(shelf.text, question)
        self._found: list[_Note] = []

    def answer(self) -> Iterator[tuple[str, bool]]:
        """The final answer, as `Remote.stream` gives it."""
        whole = len(self.chunks) == 1
        prompt = self._text(self.chunks[0]) + _ASK_WHOLE.format(self._question) if whole else self._gather()
        return self._remote.stream(prompt, max_tokens=self._reply, **_NO_THINKING)

    def sources(self, answer: str) -> list[Source]:
        """One for each chunk, the best support first."""
        found = self._found or [_Note(self._evidence.best(self.chunks[0], answer), answer)]
        supports = self._evidence.supports([span for span, _ in found], answer)
        sources = (Source(self._shelf.excerpts(span)[0], said, supports[span]) for span, said in found)
        return sorted(sources, key=lambda source: -source.support)

    def _gather(self) -> str:
        """Returns the prompt for the final answer."""
        prompts = [self._text(chunk) + _ASK_CHUNK.format(self._question) for chunk in self.chunks]
        answers = self._ask_all(prompts, "Reading")
        notes = self._found = [
            _Note(self._evidence.best(chunk, answer), answer)
            for chunk, answer in zip(self.chunks, answers, strict=True)
        ]
        while len(groups := self._grouped(notes := self._sifted(notes))) > 1:
            answers, notes = self._ask_all(list(map(self._prompt, groups)), "Combining"), []
            for group, answer in zip(groups, answers, strict=True):
                own = self._evidence.supports([note.sentence for note in group], answer)
                notes.append(_Note(max(own, key=own.__getitem__), answer))
        return self._prompt(notes)

    def _sifted(self, notes: list[_Note]) -> list[_Note]:
        """A small model invents an answer for every prompt, and those would outvote the one that it found."""
        support = {
            note: self._evidence.supports([note.sentence], note.answer)[note.sentence] for note in notes
        }
        if (best := max(support.values())) < _DIRECT:
            return notes
        ranked = sorted(notes, key=support.__getitem__)
        return [note if support[note] >= _WEAK * best else note._replace(answer="") for note in ranked]

    def _grouped(self, notes: list[_Note]) -> list[list[_Note]]:
        """Runs of notes that each fit a prompt."""
        groups: list[list[_Note]] = []
        room, bare = 0, self._remote.count(self._prompt([]))
        for note in notes:
            size = self._remote.count(self._prompt([note])) - bare + 4  # with the separators
            if size > room:
                groups.append([])
                room = self._room + self._reply - bare
            groups[-1].append(note)
            room -= size
        if len(groups) == len(notes) > 1:
            raise CommandError(
                "The model's window is too small to hold two answers, so none can be combined."
            )
        return groups

    def _ask_all(self, prompts: list[str], stage: str) -> list[str]:
        def ask(prompt: str) -> str:
            reply = self._remote.complete(prompt, max_tokens=min(self._reply // 8, 1024), **_NO_THINKING)
            return text_of(reply, "Serve one that can answer without it.").strip()

        with ThreadPool(min(self._concurrency, len(prompts))) as pool:  # its threads do not delay Ctrl-C
            return list(self._watch(pool.imap(ask, prompts), stage, len(prompts)))

    def _prompt(self, notes: list[_Note]) -> str:
        quotes = dict.fromkeys(self._shelf.excerpts(note.sentence)[0] for note in notes)
        passages = "\n\n".join(f"{' '.join(quote.text.split())} ({quote.place})" for quote in quotes)
        return _COMBINE.format(
            "\n".join(dict.fromkeys(note.answer for note in notes if note.answer)), passages, self._question
        )

    def _text(self, span: Span) -> str:
        return "\n\n".join(f"File: {each.file}\n\n{each.text}" for each in self._shelf.excerpts(span))

    def _count(self, span: Span) -> int:
        return self._remote.count(self._text(span) or ".")
