# shellcheck shell=bash
# Sourced in the checkout, with .venv active. Provides what the tests need. Outside CI it writes only to .venv/tools.
# A test whose tool is missing skips, except in CI, where it fails.

# The first argument says what the Debian packages after it are for.
provide_packages() {
  if [ "${CI:-}" = true ] && [ "$(id -u)" = 0 ]; then
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${@:2}"
  else
    echo "$1 is missing, so its tests skip. On Debian or Ubuntu: sudo apt-get install ${*:2}"
  fi
}

fetch_compose() {
  micromamba create --quiet --yes --prefix "$1" --channel conda-forge docker-compose
}

fetch_prometheus() {
  micromamba create --quiet --yes --prefix "$1" --channel conda-forge prometheus
}

# Makes an environment of Python 3.12, which NVIDIA's image has, with what the remaining arguments ask pip for.
python312_with() {
  local folder=$1 python
  shift
  for python in python3.12 "$(pyenv prefix 3.12 2>/dev/null)/bin/python3.12" "$folder/conda/bin/python3.12"; do
    if [[ $python == "$folder"/* ]]; then
      micromamba create --quiet --yes --prefix "$folder/conda" --channel conda-forge python=3.12 || return
    fi
    "$python" -m venv "$folder" 2>/dev/null && break
  done
  # The tests install their own wheel.
  "$folder/bin/python" -m pip install --quiet --no-compile pytest "$@" &&
    "$folder/bin/python" -m pip uninstall --quiet --yes boxsieve
}

fetch_numpy1() {
  # The embedded Triton pins NumPy 1. Numba is the oldest that boxsieve allows.
  python312_with "$1" ".[server,onnx]" "numba==$(grep -oP '"numba>=\K[0-9.]+' pyproject.toml)"
}

fetch_numpy2() {
  python312_with "$1" ".[onnx]" "numpy>=2"
}

fetch_numpy2_package() {
  # For .venv's own Python, which the embedded Triton's models run on.
  python -m pip install --quiet --no-deps --target "$1" "numpy>=2"
}

fetch_tracking() {
  # trackers needs NumPy 2. The OpenCV that it names needs a desktop's libraries.
  python312_with "$1" ".[client,video,supervision]" "trackers>=2.6" &&
    "$1/bin/python" -m pip uninstall --quiet --yes opencv-python &&
    "$1/bin/python" -m pip install --quiet --no-compile --force-reinstall --no-deps opencv-python-headless
}

# Fetches again when the files that are named after the tool have changed.
fetch_once() {
  local folder="$VIRTUAL_ENV/tools/$1"
  cat /dev/null "${@:2}" | cmp -s - "$folder/fetched" && return
  echo "Fetching $1 into $folder" >&2
  rm -rf "$folder"
  if "fetch_$1" "$folder" >&2; then
    cat /dev/null "${@:2}" >"$folder/fetched"
  else
    rm -rf "$folder"
    echo "Could not fetch $1, so the tests that need it cannot run." >&2
  fi
}

: "${VIRTUAL_ENV:?activate .venv first}"
PATH="$PATH:/usr/sbin" command -v haproxy >/dev/null || provide_packages HAProxy haproxy >&2
/usr/bin/python3 tests/client/rtsp_camera.py --check 2>/dev/null ||
  provide_packages "GStreamer's RTSP server" gir1.2-gst-rtsp-server-1.0 gstreamer1.0-plugins-good python3-gi >&2
docker compose version >/dev/null 2>&1 || fetch_once compose
fetch_once prometheus
fetch_once numpy1 pyproject.toml
fetch_once numpy2 pyproject.toml
fetch_once numpy2_package
fetch_once tracking pyproject.toml
