"""The commands, a family to a file. `group.py` lists them and loads only the one that runs."""
