"""Users' data, from files to batches of samples."""
