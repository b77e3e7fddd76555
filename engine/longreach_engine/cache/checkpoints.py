"""Where a prompt is likely to fork. Sliding and recurrent layers keep what it takes to resume there."""

from array import array
from itertools import compress, count, islice

_NEAREST_TOKENS = 256  # before the prompt's end
_TURNS = 2  # the system prompt with its tools, and the first message, which often holds a document


def likely_forks(prompt: "array[int]", end_of_turn: frozenset[int], span_size: int) -> set[int]:
    """In spans. Doubling distances from the end bound a replay by about the length of the changed tail."""
    end, distance = (len(prompt) - 1) // span_size, max(_NEAREST_TOKENS // span_size, 1)
    forks = {end}
    while distance < end:
        forks.add(end - distance)
        distance *= 2
    turn_ends = compress(count(), map(end_of_turn.__contains__, prompt))
    forks.update(position // span_size for position in islice(turn_ends, _TURNS))
    return forks - {0}


def reply_checkpoints(prompt_spans: int, spans: int, span_size: int) -> set[int]:
    """Those of a reply that has come this far: its end, and then ever sparser ones, as in a binary counter.

    The next prompt often renders a reply's end differently, such as the spacing of a call's arguments.
    """
    kept, stride = {spans}, max(_NEAREST_TOKENS // span_size, 1)
    while stride < spans - prompt_spans:
        last = spans - spans % stride
        kept |= {each for each in (last, last - stride) if each > prompt_spans}
        stride *= 2
    return kept
