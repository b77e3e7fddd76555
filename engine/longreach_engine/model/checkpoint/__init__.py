"""Reading checkpoints and LoRA adapters: their files, configs and tensors."""
