"""What the paper has beyond the README's path: its benchmarks, its Quark baseline, and diffusion models."""
