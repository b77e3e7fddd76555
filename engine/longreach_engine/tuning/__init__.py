"""Fine-tuning for a longer window, following LongLoRA (arXiv 2309.12307). Needs the `finetune` extra."""
