"""What the model sees of a log."""
