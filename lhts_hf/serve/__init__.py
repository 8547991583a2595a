"""The OpenAI server and the playground."""
