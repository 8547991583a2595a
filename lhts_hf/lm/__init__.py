"""The temperature-conditioned language model.

These files are copied into every checkpoint, so they import only each other, and only as `from .x import y`.
"""
