"""Rotary frequencies, and the rules for sequences longer than the window."""
