"""Bounding the memory that a request's prompts times `n` take in this process."""

from dataclasses import replace

from longreach_engine import RequestError
from longreach_server.generation import Job

MAX_PROMPT_TOKENS = 1 << 23  # over all choices, since each goes to the engine with its own copy
MAX_REPLY_SIZE = 1 << 20  # in top logprobs, which take about 250 bytes each
_TOKEN_SIZE = 4  # of a generated or scored token, in the same unit
_TOKENS_PER_ENTRY = 16  # what an entry of a set or a dictionary weighs


def check_prompts(jobs: list[Job]) -> None:
    if sum(map(_prompt_size, jobs)) > MAX_PROMPT_TOKENS:
        raise RequestError(
            f"The prompts times n, with the grammar, logit_bias and stop_token_ids of each, are over the "
            f"limit of {MAX_PROMPT_TOKENS:,} tokens. Split the request.",
            "n",
        )


def _prompt_size(job: Job) -> int:
    sampling = job.sampling
    entries = len(sampling.logit_bias) + len(sampling.stop_token_ids)
    return len(job.prompt.tokens) + len(sampling.grammar or "") + _TOKENS_PER_ENTRY * entries


def bound_reply(jobs: list[Job], limit: int, stream: bool, prompts_returned_by: str | None) -> list[Job]:
    """Refuse a reply that would be too large to hold. Without `max_tokens`, its choices end at that size.

    `prompts_returned_by` is the field, if any, that makes each choice repeat its prompt.
    """
    sampling = jobs[0].sampling
    token_size = _TOKEN_SIZE + (sampling.logprobs or 0)
    capacity = max(MAX_REPLY_SIZE, (_TOKEN_SIZE + 1) * limit)  # one sequence with one top logprob always fits
    returned = sum(len(job.prompt.tokens) for job in jobs) if prompts_returned_by else 0
    returned_size = 1 if sampling.prompt_logprobs is None else token_size
    if returned * returned_size > capacity:
        raise RequestError(
            f"{prompts_returned_by} would return {returned:,} tokens of prompts over all choices; with these "
            f"logprobs the limit is {capacity // returned_size:,}. Split the request.",
            prompts_returned_by,
        )
    room = (capacity - returned * returned_size) // token_size
    wanted = sum(min(sampling.max_tokens or limit, limit - len(job.prompt.tokens)) for job in jobs)
    if stream or wanted <= room:
        return jobs
    if sampling.max_tokens is None and (each := room // len(jobs)) >= max(1, sampling.min_tokens):
        return [replace(job, sampling=replace(job.sampling, max_tokens=each)) for job in jobs]
    raise RequestError(
        f"The choices could have {wanted:,} tokens in all. With these logprobs, the limit for a reply that "
        f"is not streamed is {room:,}. Stream it, or lower max_tokens, n or the logprobs.",
        "max_tokens",
    )
