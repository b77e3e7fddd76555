"""`longreach eval`: needle in a haystack, RULER-style tasks and perplexity, over HTTP."""
