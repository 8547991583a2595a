"""Prompts in, scored samples out: the one engine behind evaluation, the benchmarks and the commands."""
