"""Released import paths. The code is in `backend`, `configs`, `launcher` and `steps`."""
