#!/usr/bin/env bash
# Makes .venv if needed, then runs lint, types and every test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck source=scripts/venv.sh
source scripts/venv.sh
ensure_venv test
# Peers whose own pins would downgrade torch or bring a second OpenCV, so that no extra can name them.
pip install --quiet --no-deps facenet-pytorch==2.6.0 ultralytics==8.4.190 rfdetr==1.13.0 \
  mmcv-lite==2.2.0 mmengine==0.10.7 addict platformdirs termcolor yapf
# shellcheck source=scripts/system_tools.sh
source scripts/system_tools.sh

ruff check .
ruff format --check .
mypy
# A file's tests share servers and exports, so each file stays with one worker, in the order of the folders.
pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder "$@"
