#!/bin/sh
# Runs the real `cuda` build against the simulated driver. It needs Linux, and no GPU or CUDA toolkit.
#
#   tests/simulated-gpu.sh [FILTER]   the conformance suite on NCCL, and tests/simulated_gpu
#   tests/simulated-gpu.sh clippy     lints the `cuda` build
set -eu
cd "$(dirname "$0")/.."

# A target folder of its own, since its kernels are empty files.
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$PWD/target}/simulated"
export NVCC="$PWD/tests/simulated-driver/nvcc" CUDA_COMPUTE_CAP=90 CUDARC_CUDA_VERSION=13000

cargo build --release --package simulated-driver
libraries="$(cd "$CARGO_TARGET_DIR" && pwd)/driver"
mkdir -p "$libraries"
for name in cuda cudart nccl cublas cublasLt curand nvrtc; do
    ln -sf ../release/libsimulated_driver.so "$libraries/lib$name.so"
done
export LIBRARY_PATH="$libraries" LD_LIBRARY_PATH="$libraries"

# No kernel runs, so optimising would only slow the build.
cuda() {
    command=$1
    shift
    cargo "$command" --config 'profile.dev.opt-level=0' --config 'profile.dev.package."*".opt-level=0' \
        --config 'profile.dev.package.girandole-models.opt-level=0' \
        --config 'profile.dev.package.girandole-runtime.opt-level=0' \
        --config 'profile.dev.package.girandole-schedules.opt-level=0' \
        --package girandole --package girandole-comm --no-default-features --features cuda,cli "$@"
}

if [ "${1:-}" = clippy ]; then
    cuda clippy --package girandole-runtime --package girandole-models --all-targets -- -D warnings
else
    # One test at a time, because all share the simulated machine and its log.
    cuda test --test conformance --test simulated_gpu -- --include-ignored --test-threads=1 \
        --skip threads:: --skip unbuffered:: --skip tcp:: "$@"
fi
