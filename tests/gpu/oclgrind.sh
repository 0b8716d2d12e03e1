#!/usr/bin/env bash
# Runs a command with Oclgrind as the only OpenCL device. It fails if Oclgrind reports a race, a stray access or
# anything else, all of which go to standard error.
set -euo pipefail

driver=$(find /usr/lib /usr/local/lib -maxdepth 3 -name liboclgrind-rt-icd.so -print -quit)
[[ $driver ]] || { echo "Oclgrind is not installed; Debian's package is oclgrind" >&2 && exit 1; }
reports=$(mktemp)
trap 'head -n 200 "$reports" >&2; rm "$reports"' EXIT
# Oclgrind takes one kernel at a time in a context.
RUST_TEST_THREADS=1 GLOW_TEST_GPU=OpenCL OCL_ICD_VENDORS=$driver OCLGRIND_DATA_RACES=1 "$@" 2>"$reports"
! grep -qvE '^[0-9]+ warnings? generated\.$' "$reports"
