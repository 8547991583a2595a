"""The name under which `training_args.bin` files may hold this class."""

from ..paper.diffusion.arguments import LHTSDiffusionTrainingArguments

__all__ = ["LHTSDiffusionTrainingArguments"]
