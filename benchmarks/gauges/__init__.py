"""What the measured scripts call to time themselves and their peers."""
