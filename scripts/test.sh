#!/usr/bin/env bash
# Makes .venv if needed, then runs lint, types and every test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck source=scripts/venv.sh
source scripts/venv.sh
ensure_venv test
# Only its trained face detector is used. Its own pins would downgrade torch, so no extra can name it.
pip install --quiet --no-deps facenet-pytorch==2.6.0
# shellcheck source=scripts/system_tools.sh
source scripts/system_tools.sh

ruff check .
ruff format --check .
mypy
pytest "$@"
