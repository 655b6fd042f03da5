"""Follow the script's loops, save at their safe points, and resume from a checkpoint."""
