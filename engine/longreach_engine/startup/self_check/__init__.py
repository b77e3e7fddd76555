"""The GPU's self-check at start-up: a tiny random model on the device, against the reference kernels."""
