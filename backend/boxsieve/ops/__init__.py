"""The public operators, one file per original."""
