#!/usr/bin/env bash
# Runs everything that needs a GPU, and writes one report: scripts/gpu_report.sh [DIR] [--parts NAME...] [--budget S]
# It installs nothing, and takes the packages of $PYTHON, or else of .venv, or else of python3. See --help.
set -euo pipefail

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python="$scripts/../.venv/bin/python"
[ -x "$python" ] || python=python3
exec "${PYTHON:-$python}" "$scripts/gpu_report.py" "$@"
