"""Which sequences run in a step, and how far. No tensors."""
