"""Inside the training process."""
