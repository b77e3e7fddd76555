"""Tiny models, oracles and harnesses that the tests share."""
