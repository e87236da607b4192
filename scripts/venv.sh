# shellcheck shell=bash
# Sourced by the other scripts. `ensure_venv EXTRA` makes .venv if needed, installs that extra and activates it.
ensure_venv() {
  local root stamp
  root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
  stamp="$root/.venv/installed-$1"
  if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    echo "Installing boxsieve[$1] into .venv. The first time, this downloads several GB." >&2
    [ -x "$root/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv" || return
    (cd "$root" && .venv/bin/python -m pip install --editable ".[$1]") >&2 || return
    cp "$root/pyproject.toml" "$stamp"
  fi
  export VIRTUAL_ENV="$root/.venv" PATH="$root/.venv/bin:$PATH"
}
