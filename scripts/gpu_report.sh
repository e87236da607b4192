#!/usr/bin/env bash
# Runs everything that needs a GPU, and writes one report: scripts/gpu_report.sh [DIR]
# Use an idle GPU. compute-sanitizer comes with the CUDA toolkit. Every step runs, even after one fails.
set -uo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
out=$(realpath -m "${1:-$root/out/gpu-report}")
report="$out/report.md"
failed=()

cd "$root" || exit
# shellcheck source=scripts/venv.sh
source scripts/venv.sh
ensure_venv test || exit
mkdir -p "$out" || exit

step() {
  local title=$1 result=passed
  shift
  echo "== $title" >&2
  printf '\n## %s\n\n```\n$ %s\n' "$title" "$*" >>"$report"
  "$@" 2>&1 | tee -a "$report" || result=FAILED
  printf '```\n\n%s\n' "$result" >>"$report"
  [ "$result" = passed ] || failed+=("$title")
}

printf '# boxsieve on a GPU\n\n%s, commit %s\n' "$(date -u '+%F %R UTC')" "$(git describe --always --dirty)" >"$report"
step "Hardware" nvidia-smi
step "Versions, and results against the CPU" boxsieve check --require-gpu
# Without a working GPU the tests below would skip, and seem to pass.
if [ "${#failed[@]}" -eq 0 ]; then
  step "Tests" pytest -q tests/ops tests/cuda -k "not emulated and not sanitizers" --ignore tests/cuda/test_live_triton.py
  # Libraries probe the driver with calls that may fail, and CuPy raises the errors that matter.
  for tool in memcheck racecheck initcheck; do
    step "compute-sanitizer $tool" env BOXSIEVE_TEST_WITHOUT_POOL=1 compute-sanitizer --tool "$tool" --error-exitcode 1 \
      --report-api-errors no python -m pytest -q -k "gpu and not more_tiles" \
      tests/cuda/test_{random_jobs,sizes,untrusted_values}.py
  done
  step "Live Triton" pytest -q tests/cuda/test_live_triton.py tests/serving
  step "GPU memory of one model instance" python -m tests.cuda.instance_memory
  step "Speed" boxsieve bench --device cuda --json "$out/bench.json"
fi

printf '\n## Summary\n\n' >>"$report"
if [ "${#failed[@]}" -eq 0 ]; then
  echo "Every step passed."
else
  printf -- '- FAILED: %s\n' "${failed[@]}"
fi | tee -a "$report"
echo "The report is $report" >&2
[ "${#failed[@]}" -eq 0 ]
