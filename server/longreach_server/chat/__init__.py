"""Chats, apart from any wire format: a conversation becomes a prompt, and the output becomes events."""
