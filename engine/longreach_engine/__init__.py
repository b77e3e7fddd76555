"""The Longreach engine: token ids in, token ids out."""
