"""The part of a replay that runs in the script's own process. `engine/opening.py` leads here."""
