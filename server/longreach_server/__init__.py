"""Longreach over HTTP: text, the OpenAI-style API, metrics and the command line."""
