"""`longreach eval`: what a model, behind any OpenAI-style URL, can find in a long prompt."""
