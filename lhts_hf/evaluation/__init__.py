"""Measuring how far a sampler is from p^(1/T), and what its text is like."""
