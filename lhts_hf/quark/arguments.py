"""The name under which `training_args.bin` files may hold this class."""

from ..paper.quark.arguments import QuarkTrainingArguments

__all__ = ["QuarkTrainingArguments"]
