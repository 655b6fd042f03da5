"""Running the user's script for our own ends, and leaving their files as they were.

Inside the script's processes `guard` notes each file before it is first changed. Outside, `Scratch` puts them back.
"""
