"""Reading files and data sets, and turning their rows into batches."""
