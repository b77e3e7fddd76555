"""Chat templates: learning what one can do by rendering probes, and adapting each conversation to it."""
