"""Running a plan through the model: backends, model runners and CUDA graphs."""
