# shellcheck shell=bash
# Sourced with .venv active. Provides what tests/deploy needs. Outside CI it writes only to .venv/tools.
# A test whose tool is missing skips, except in CI, where it fails.

provide_haproxy() {
  if [ "${CI:-}" = true ] && [ "$(id -u)" = 0 ]; then
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends haproxy
  else
    echo "HAProxy is missing, so the load balancer's tests skip. On Debian or Ubuntu: sudo apt-get install haproxy"
  fi
}

fetch_compose() {
  micromamba create --quiet --yes --prefix "$1" --channel conda-forge docker-compose
}

fetch_numpy2() {
  # .venv itself has NumPy 1, which the embedded Triton pins.
  python -m venv "$1" && "$1/bin/python" -m pip install --quiet "numpy>=2" numba pytest
}

fetch_once() {
  local folder="$VIRTUAL_ENV/tools/$1"
  [ -e "$folder/fetched" ] && return
  echo "Fetching $1 into $folder" >&2
  rm -rf "$folder"
  if "fetch_$1" "$folder" >&2; then
    touch "$folder/fetched"
  else
    rm -rf "$folder"
    echo "Could not fetch $1, so the tests that need it cannot run." >&2
  fi
}

: "${VIRTUAL_ENV:?activate .venv first}"
PATH="$PATH:/usr/sbin" command -v haproxy >/dev/null || provide_haproxy >&2
docker compose version >/dev/null 2>&1 || fetch_once compose
fetch_once numpy2
