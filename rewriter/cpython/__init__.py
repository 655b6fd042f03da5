"""The only code that reads or writes the interpreter's own memory."""
