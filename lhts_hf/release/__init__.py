"""Getting a checkpoint to other people: publishing it, and exporting it for other programs."""
