"""Checkpoints, and the one decoder that runs them."""
