"""Teaching a model a longer window, after LongLoRA (arXiv 2309.12307). Needs the `finetune` extra."""
