#!/usr/bin/env bash
# Runs the device tests and the benchmark from the folder that `make gpu-bundle` makes.
#
# Usage: run.sh [PART...] [-- ARGUMENTS OF THE BENCHMARK]
#
#   rust         the drivers, the vendor libraries and the generated kernels
#   conformance  ONNX's backend suite
#   c            the C interface, with device buffers and the host's stream or context
#   python       DLPack tensors, and models split between CPU and GPU
#   decoders     language models, control flow and the provider, against ONNX Runtime
#   arithmetic   hard data, and the files that exporters write
#   memcheck     the kernel tests under compute-sanitizer
#   racecheck    likewise
#   bench        ResNet-50, MiniLM and DLRM beside PyTorch
#   decoding     a language model with 4-bit weights beside PyTorch
#
# All parts by default. They run side by side, except that a benchmark times nothing until the others have ended.
#
#   GLOW_TEST_GPU  the kind of device: CUDA (default) or OpenCL
#   PYTHON         an interpreter with numpy, onnx and pytest; for the decoders also onnxruntime, and for the benchmark
#                  torch, torchvision, timm and transformers. NVIDIA's wheels in its environment are used
#   LOGS           where the logs go
#   WORK           where files are unpacked and models are kept between calls
#   PART_SECONDS   the time limit of each part
set -uo pipefail

bundle=$(cd "$(dirname "$0")" && pwd)
parts=()
while (($#)) && [[ $1 != -- ]]; do parts+=("$1") && shift; done
shift
((${#parts[@]})) || parts=(rust conformance c python decoders arithmetic memcheck racecheck bench decoding)

export GLOW_TEST_GPU=${GLOW_TEST_GPU:-CUDA} PYTHON=${PYTHON:-python3} PYTHONUNBUFFERED=1
WORK=$(realpath -m "${WORK:-$bundle/work}")
LOGS=$(realpath -m "${LOGS:-$WORK/logs}")
mkdir -p "$WORK" "$LOGS" && tar -C "$WORK" -xf "$bundle/files.tar.xz" && cd "$WORK" || exit
export WORK PYTHONPATH=$WORK/python ONNXIFI_LIBRARY=$WORK/lib/libonnxifi.so
export LD_LIBRARY_PATH=$WORK/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
VIRTUAL_ENV=$("$PYTHON" -c 'import sys; print(sys.prefix)') && export VIRTUAL_ENV || exit

part_rust() {
    local device_only=()
    [[ $GLOW_TEST_GPU == CUDA ]] && device_only=(--include-ignored)
    bin/rust-onnxifi gpu "${device_only[@]}"
}
part_conformance() {
    local jobs=$((($(nproc) + 1) / 2)) version
    "$PYTHON" tests/python/conformance.py --targets gpu --jobs $jobs && return
    version=$("$PYTHON" -c 'import onnx; print(onnx.__version__)')
    if ! grep -qx "onnx==$version" tests/python/requirements.txt; then
        echo "The known gaps are not those of onnx $version. What the CPU fails too is no fault of the GPU:"
        "$PYTHON" tests/python/conformance.py --targets cpu --jobs $jobs
    fi
    return 1
}
part_c() { TESTS=gpu ffi-tests/run.sh bin/c-tests; }
part_python() { "$PYTHON" -m pytest -p no:cacheprovider -m "not network" tests/python/test_gpu.py; }
part_decoders() { "$PYTHON" -m pytest -p no:cacheprovider tests/python/test_gpu_decoders.py; }
part_arithmetic() { "$PYTHON" -m pytest -p no:cacheprovider -m gpu tests/python/test_{gpu_arithmetic,exports}.py; }
# Some tests make the driver refuse a call, which is no fault.
sanitize() { compute-sanitizer --tool "$1" --error-exitcode 1 "${@:2}" bin/rust-onnxifi gpu::kernels_; }
part_memcheck() { sanitize memcheck --report-api-errors no; }
part_racecheck() { sanitize racecheck; }
part_bench() { "$PYTHON" -m benches.gpu --backend "$GLOW_TEST_GPU" --lock "$WORK/timing.lock" "$@"; }
part_decoding() { "$PYTHON" -m benches.gpu.decoding --backend "$GLOW_TEST_GPU" --lock "$WORK/timing.lock"; }

# shellcheck disable=SC2046
export -f sanitize $(compgen -A function part_)
for part in "${parts[@]}"; do
    [[ $(type -t "part_$part") ]] || { echo "unknown part $part; the top of $0 lists them" >&2 && exit 2; }
done

echo "glow-onnxifi $(cat commit) on $GLOW_TEST_GPU: $(nvidia-smi -L 2>/dev/null | cut -d '(' -f 1)"
children=()
for part in "${parts[@]}"; do
    (
        [[ $part == bench || $part == decoding ]] || flock --shared 9
        timeout --kill-after 5 "${PART_SECONDS:-1800}" bash -c "part_$part \"\$@\"" "$part" "$@" 9>&-
        status=$?
        echo "$part ended with status $status after $SECONDS s"
        exit $status
    ) >"$LOGS/$part.log" 2>&1 9>"$WORK/timing.lock" &
    children+=($!)
done
failed=()
for index in "${!parts[@]}"; do
    part=${parts[index]}
    wait "${children[index]}" || failed+=("$part")
    echo "=== $part"
    tail -n "$([[ $part == bench ]] && echo 21 || echo 6)" "$LOGS/$part.log" | cut -c -200
done
echo "=== failed: ${failed[*]:-none}. The logs are in $LOGS."
((${#failed[@]} == 0))
