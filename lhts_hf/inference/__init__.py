"""Prompts in, replies out: `LLM`, and the engine behind it, the commands, tasks and the server."""
