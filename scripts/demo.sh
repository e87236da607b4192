#!/usr/bin/env bash
# Sets up .venv if needed, then runs `boxsieve demo` with the given arguments.
set -euo pipefail
# shellcheck source=scripts/venv.sh
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"
ensure_venv demo
exec boxsieve demo "$@"
