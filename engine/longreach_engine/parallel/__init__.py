"""Running one engine on several ranks."""
