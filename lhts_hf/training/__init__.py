"""Finetuning a language model with LHTS."""
