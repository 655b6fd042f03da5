"""The user's running program: its files, its frames on the stack, and its command line."""
