"""The OpenAI server and the playground, which share one scheduler."""
