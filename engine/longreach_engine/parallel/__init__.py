"""Running one engine on several ranks, by tensor parallelism and context parallelism."""
