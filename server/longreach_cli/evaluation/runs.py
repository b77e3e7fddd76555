"""Putting questions to a server, and summing up its replies as JSON."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product, takewhile
from statistics import fmean

from longreach_cli.evaluation import tasks
from longreach_cli.evaluation.haystack import fit, passage, plant
from longreach_cli.evaluation.tasks import Puzzle, Question
from longreach_cli.http_client import CommandError, Json, Remote, text_of

_AT_ONCE = 8  # questions
_ROOM = 16  # tokens, for the questions' different lengths
_BINS = 32  # of positions, in the longest prompt

Trial = tuple[int, int]  # a length, and a passage's number


@dataclass(frozen=True)
class Run:
    remote: Remote
    text: str | None
    lengths: list[int]  # of prompt and reply together, ascending
    passages: int
    seed: int
    track: Callable[[list[Trial]], Iterable[Trial]]  # shows progress

    def needle(self, codes: int) -> Json:
        return self._summary(self._answers(lambda rng, _: [tasks.needles(rng, codes)]))

    def ruler(self, threshold: float) -> Json:
        summary = self._summary(
            self._answers(lambda rng, length: [tasks.planted_tasks(rng), tasks.frequent_words(rng, length)])
        )
        passed = takewhile(lambda row: row["score"] >= threshold, summary["results"])
        return {
            "threshold": threshold,
            "effective_length": max((row["length"] for row in passed), default=None),
        } | summary

    def perplexity(self) -> Json:
        """Each length is scored by itself, since a position rule may go by the whole length."""
        width = -(-self.lengths[-1] // _BINS)
        losses: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for length, number in self.track(self._trials()):
            text = passage(self.text, self.lengths[-1], random.Random(f"{self.seed} {number}"))
            reply = self.remote.complete(
                fit(self.remote, text, length - 1, str), echo=True, logprobs=1, max_tokens=1
            )
            count, logprobs = reply["usage"]["prompt_tokens"], reply["choices"][0].get("logprobs") or {}
            if len(scores := logprobs.get("token_logprobs") or []) < count:
                raise CommandError("The server gives no logprobs for a prompt (`echo` with `logprobs`).")
            for position in range(1, count):
                losses[length][position // width * width].append(-scores[position])
        rows = [
            {
                "length": length,
                "perplexity": math.exp(fmean(loss for some in bins.values() for loss in some)),
                "loss": {str(start): fmean(some) for start, some in bins.items()},
            }
            for length, bins in losses.items()
        ]
        return {"positions_per_bin": width, "results": rows}

    def _trials(self) -> list[Trial]:
        return list(product(self.lengths, range(self.passages)))

    def _answers(self, make: Callable[[random.Random, int], list[Puzzle]]) -> list[Json]:
        answers = []
        for length, number in self.track(self._trials()):
            rng = random.Random(f"{self.seed} {length} {number}")
            for puzzle in make(rng, length):
                solved = self._solve(puzzle, puzzle.own_text or passage(self.text, length, rng), length)
                answers += [{"length": length, "passage": number} | answer for answer in solved]
        return answers

    def _solve(self, puzzle: Puzzle, text: str, length: int) -> list[Json]:
        chat, (first, *others) = self.remote.api == "chat", puzzle.questions
        longest = max((f"{each.text}\n{each.opening}" for each in puzzle.questions), key=len)
        room = length - _ROOM - max(each.max_tokens(chat) for each in puzzle.questions)
        text = fit(self.remote, text, room, lambda part: f"{plant(part, puzzle.facts)}\n\n{longest}")
        ask = partial(self._ask, plant(text, puzzle.facts))
        with ThreadPoolExecutor(_AT_ONCE) as pool:  # the first question alone fills the cache
            return [ask(first), *pool.map(ask, others)]

    def _ask(self, haystack: str, question: Question) -> Json:
        most = question.max_tokens(self.remote.api == "chat")
        reply = self.remote.complete(
            f"{haystack}\n\n{question.text}", f"\n{question.opening}", max_tokens=most
        )
        return {
            "label": question.label,
            "expected": question.answers,
            "reply": text_of(reply),
            "score": question.score(text_of(reply)),
            "prompt_tokens": reply["usage"]["prompt_tokens"],
            "cached_tokens": (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens"),
        }

    def _summary(self, answers: list[Json]) -> Json:
        scores: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for answer in answers:
            scores[answer["length"]][answer["label"]].append(answer["score"])
        rows = [
            {
                "length": length,
                "questions": sum(map(len, own.values())),
                "score": fmean(map(fmean, own.values())),
                "scores": {label: fmean(some) for label, some in own.items()},
            }
            for length, own in scores.items()
        ]
        return {"results": rows, "answers": answers}
