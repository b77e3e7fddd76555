"""Chats: templates, output parsers for reasoning and tool calls, and grammars for calls."""
