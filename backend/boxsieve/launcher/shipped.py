"""Where the files that Triton loads are: inside the package in a wheel, and beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]

BACKEND_ENTRY = _ROOT / "backend" / "model.py"
OPERATOR_MODELS = _ROOT / "model_repository"
