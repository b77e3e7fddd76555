"""Running an evaluation against a server, and summarizing the replies as a JSON report."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, product, takewhile
from statistics import fmean

from longreach_cli.errors import CommandError
from longreach_cli.evaluation.haystack import cut_to_tokens, insert_facts, sample_passage
from longreach_cli.evaluation.tasks import (
    Question,
    Task,
    frequent_words_task,
    needle_task,
    ruler_retrieval_task,
)
from longreach_cli.http_client import ApiClient, Json, reply_text

_CONCURRENT_QUESTIONS = 8
_MARGIN_TOKENS = 16  # the question with the most characters may not be the one with the most tokens
_POSITION_BINS = 32  # at the longest length

type Trial = tuple[int, int]  # a length, and a passage's index


@dataclass(frozen=True)
class Evaluator:
    client: ApiClient
    text: str | None  # the source of haystacks; None generates them
    lengths: list[int]  # tokens of prompt and reply together, ascending
    passages: int  # at each length
    seed: int
    show_progress: Callable[[list[Trial]], Iterable[Trial]]

    def needle(self, codes: int) -> Json:
        answers = self._run_tasks(lambda rng, _length: [needle_task(rng, codes)])
        return self._report("needle", results=_scores_by_length(answers), answers=answers)

    def ruler(self, threshold: float) -> Json:
        answers = self._run_tasks(
            lambda rng, length: [ruler_retrieval_task(rng), frequent_words_task(rng, length)]
        )
        results = _scores_by_length(answers)
        passed = takewhile(lambda result: result["score"] >= threshold, results)
        effective_length = max((result["length"] for result in passed), default=None)
        return self._report(
            "ruler", threshold=threshold, effective_length=effective_length, results=results, answers=answers
        )

    def perplexity(self) -> Json:
        """Each length gets its own request, since dynamic RoPE scaling depends on the total length."""
        bin_width = math.ceil(self.lengths[-1] / _POSITION_BINS)
        losses: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for length, index in self._trials():
            passage = sample_passage(self.text, self.lengths[-1], random.Random(f"{self.seed} {index}"))
            prompt = cut_to_tokens(passage, length - 1, self.client.count_tokens)
            for position, logprob in enumerate(self._prompt_logprobs(prompt), 1):
                bin_start = position // bin_width * bin_width
                losses[length][bin_start].append(-logprob)
        results = [
            {
                "length": length,
                "perplexity": math.exp(fmean(chain.from_iterable(bins.values()))),
                "loss": {str(bin_start): fmean(values) for bin_start, values in bins.items()},
            }
            for length, bins in losses.items()
        ]
        return self._report("perplexity", positions_per_bin=bin_width, results=results)

    def _report(self, name: str, **measurements: object) -> Json:
        return {
            "eval": name,
            "model": self.client.model,
            "api": self.client.api,
            "passages": self.passages,
            "seed": self.seed,
            **measurements,
        }

    def _trials(self) -> Iterable[Trial]:
        return self.show_progress(list(product(self.lengths, range(self.passages))))

    def _prompt_logprobs(self, prompt: str) -> list[float]:
        """One for each token of the prompt but the first."""
        reply = self.client.complete(prompt, echo=True, logprobs=1, max_tokens=1)
        prompt_tokens = reply["usage"]["prompt_tokens"]
        logprobs: list[float] = (reply["choices"][0].get("logprobs") or {}).get("token_logprobs") or []
        if len(logprobs) < prompt_tokens:
            raise CommandError("The server gives no logprobs for a prompt (`echo` with `logprobs`).")
        return logprobs[1:prompt_tokens]

    def _run_tasks(self, make_tasks: Callable[[random.Random, int], list[Task]]) -> list[Json]:
        answers = []
        for length, index in self._trials():
            rng = random.Random(f"{self.seed} {length} {index}")
            for task in make_tasks(rng, length):
                filler = task.haystack or sample_passage(self.text, length, rng)
                haystack = self._build_haystack(task, filler, length)
                for answer in self._ask_all(haystack, task.questions):
                    answers.append({"length": length, "passage": index} | answer)
        return answers

    def _build_haystack(self, task: Task, filler: str, length: int) -> str:
        """The task's facts in as much filler as leaves room for any of its questions, and the reply."""
        longest = max((f"{question.text}\n{question.answer_prefix}" for question in task.questions), key=len)

        def count_tokens(prefix: str) -> int:
            return self.client.count_tokens(f"{insert_facts(prefix, task.facts)}\n\n{longest}")

        max_prompt_tokens = length - _MARGIN_TOKENS - max(map(self._max_reply_tokens, task.questions))
        return insert_facts(cut_to_tokens(filler, max_prompt_tokens, count_tokens), task.facts)

    def _ask_all(self, haystack: str, questions: list[Question]) -> list[Json]:
        """The first question goes alone, so that the rest find the haystack in the prefix cache."""
        ask = partial(self._ask, haystack)
        with ThreadPoolExecutor(_CONCURRENT_QUESTIONS) as pool:
            return [ask(questions[0]), *pool.map(ask, questions[1:])]

    def _ask(self, haystack: str, question: Question) -> Json:
        reply = self.client.complete(
            f"{haystack}\n\n{question.text}",
            answer_prefix=f"\n{question.answer_prefix}",
            max_tokens=self._max_reply_tokens(question),
        )
        text = reply_text(reply, reasoning_remedy="Use --api completions.")
        return {
            "label": question.label,
            "expected": question.answers,
            "reply": text,
            "score": question.score(text),
            "prompt_tokens": reply["usage"]["prompt_tokens"],
            "cached_tokens": (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens"),
        }

    def _max_reply_tokens(self, question: Question) -> int:
        return question.max_tokens(chat=self.client.api == "chat")


def _scores_by_length(answers: list[Json]) -> list[Json]:
    """A length's score is the mean over its labels, so each task or depth has the same weight."""
    scores: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for answer in answers:
        scores[answer["length"]][answer["label"]].append(answer["score"])
    return [
        {
            "length": length,
            "questions": sum(map(len, by_label.values())),
            "score": fmean(map(fmean, by_label.values())),
            "scores": {label: fmean(values) for label, values in by_label.items()},
        }
        for length, by_label in scores.items()
    ]
