"""Continuous batching: which sequences run in each step, and how many tokens each gets. No tensors."""
