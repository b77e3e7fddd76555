"""Observing which steps replay a CUDA graph."""

import threading
from collections import defaultdict


def record_replays(monkeypatch):
    """The sizes of the graphs that are replayed from now on, by thread."""
    from longreach_engine.execution.cuda_graphs import _CapturedDecoder  # imports triton

    begin, replays = _CapturedDecoder.begin, defaultdict(list)

    def recording_begin(decoder, context):
        replays[threading.get_ident()].append(len(context.tokens))
        return begin(decoder, context)

    monkeypatch.setattr(_CapturedDecoder, "begin", recording_begin)
    return replays
