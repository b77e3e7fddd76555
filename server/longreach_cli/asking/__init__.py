"""Answering a question about more text than a model can read at once."""
