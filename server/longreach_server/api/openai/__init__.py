"""The OpenAI-compatible endpoints, and vLLM's additions to them."""
