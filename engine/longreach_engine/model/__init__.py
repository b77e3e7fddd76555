"""The model: a decoder made of typed parts, the families that pick those parts, and their checkpoints."""
