"""Reading the answer that a reply gives, and marking it against the right one. This imports no torch."""
