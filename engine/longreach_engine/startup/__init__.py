"""Turning an `EngineConfig` into an `EngineCore`: loading the model, sizing memory and building the cache."""
