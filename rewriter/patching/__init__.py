"""Replace other people's functions in a way that can be undone."""
