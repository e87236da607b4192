"""Released import paths. The code is in `backend`, `configs` and `launcher`."""
