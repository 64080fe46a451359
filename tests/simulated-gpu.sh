#!/bin/bash
# Runs the real `cuda` build on the simulated driver. It needs Linux, g++ and python3 with pip, and no GPU.
#
#   tests/simulated-gpu.sh [FILTER]      the conformance suite on NCCL, and tests/simulated_gpu
#   tests/simulated-gpu.sh reference     all the steps of tests/gpu.sh, one process a rank
#   tests/simulated-gpu.sh gpt FLAGS     pipeline_gpt --device cuda FLAGS
#   tests/simulated-gpu.sh count FLAGS   the same with no kernel run, and then each rank's totals as JSON
#   tests/simulated-gpu.sh clippy        lints the `cuda` build
#   tests/simulated-gpu.sh assemble      fails on a warning, a register spill or an atomic operation in our kernels
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}

if [ "${1:-}" = count ] && printf '%s\n' "${@:2}" | grep -qE '^--(checkpoint|export)(=|$)'; then
    echo "count computes nothing, so --checkpoint and --export would save weights of zeros" >&2
    exit 2
fi

# fetch FOLDER PACKAGE...: installs Python packages into a folder, which is either whole or missing.
fetch() {
    [ ! -d "$1" ] || return 0
    echo "fetching ${*:2}" >&2
    mkdir -p "$(dirname "$1")"
    local partial
    partial=$(mktemp -d "$1.XXXXXX")
    python3 -m pip install --quiet --no-deps --target "$partial" "${@:2}" >&2 || { rm -r "$partial"; exit 1; }
    mv -T "$partial" "$1" 2> /dev/null || rm -r "$partial"
}

SIMULATED_NVCC=${SIMULATED_NVCC:-$(command -v nvcc || true)}
if [ -z "$SIMULATED_NVCC" ]; then
    fetch "$cache/girandole-nvcc-13.0.88" nvidia-{cuda-nvcc,cuda-crt,nvvm}==13.0.88 nvidia-cuda-runtime==13.0.96 \
        nvidia-cuda-cccl==13.0.85
    SIMULATED_NVCC=$cache/girandole-nvcc-13.0.88/nvidia/cu13/bin/nvcc
fi
export SIMULATED_NVCC NVCC=$root/tests/simulated-driver/nvcc CUDA_COMPUTE_CAP=80 CUDARC_CUDA_VERSION=13000

# The dependencies are shared with the CPU build. The programs get a folder of their own.
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
export CARGO_BUILD_BUILD_DIR=${CARGO_BUILD_BUILD_DIR:-$target} CARGO_TARGET_DIR=$target/simulated
# The first setting keeps candle's kernels, some of which are left empty, apart from those of a real `cuda` build. The
# others save minutes of compiling code that only launches kernels here.
profile=(--config profile.dev.package.candle-kernels.opt-level=2)
for package in candle-core candle-nn; do
    profile+=(--config "profile.dev.package.$package.opt-level=0")
done
cuda_build=(--manifest-path "$root/Cargo.toml" --workspace --features cuda "${profile[@]}")

if [ "${1:-}" = clippy ]; then
    exec cargo clippy "${cuda_build[@]}" --all-targets -- -D warnings
fi

if [ "${1:-}" = assemble ]; then
    ptx=$(mktemp --suffix .ptx)
    trap 'rm "$ptx"' EXIT
    for source in "$root"/kernels/cuda/*.cu; do
        "$SIMULATED_NVCC" -std=c++17 -arch=compute_80 --ptx -Werror all-warnings -o "$ptx" "$source"
        if grep -E '^\s*(@\S+\s+)?(atom|red)\.' "$ptx"; then exit 1; fi
        for card in sm_80 sm_90; do
            "$SIMULATED_NVCC" -arch=$card --cubin -Xptxas --warn-on-spills,--warning-as-error -o /dev/null "$ptx"
        done
    done
    exit
fi

# The driver, which the programs link to.
cargo build --manifest-path "$root/Cargo.toml" --package simulated-driver
mkdir -p "$CARGO_TARGET_DIR/driver"
for name in cuda cudart nccl cublas cublasLt curand nvrtc; do
    link=$CARGO_TARGET_DIR/driver/lib$name.so
    [ "$link" -ef "$CARGO_TARGET_DIR/debug/libsimulated_driver.so" ] || ln -sf ../debug/libsimulated_driver.so "$link"
done
export LIBRARY_PATH=$CARGO_TARGET_DIR/driver
export LD_LIBRARY_PATH=$CARGO_TARGET_DIR/driver${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
# It would hide simulated GPUs as it does real ones.
unset CUDA_VISIBLE_DEVICES

if [ "${1:-}" = gpt ] || [ "${1:-}" = count ]; then
    cargo build "${cuda_build[@]}" --example pipeline_gpt
    gpt=("$CARGO_TARGET_DIR/debug/examples/pipeline_gpt" --device cuda "${@:2}")
    [ "$1" = count ] || exec "${gpt[@]}"
    totals=$(mktemp -d)
    trap 'rm -r "$totals"' EXIT
    SIMULATED_COUNT_INTO=$totals "${gpt[@]}"
    [[ " $* " != *" --help "* && " $* " != *" -h "* ]] || exit 0
    ranks=$(paste -d , "$totals"/*.json)
    echo "[$ranks]"
    exit
fi

if ! python3 -c 'import triton' 2> /dev/null; then
    triton=$cache/girandole-triton-3.9.0-$(python3 -c 'import sys; print(sys.implementation.cache_tag)')
    fetch "$triton" triton==3.9.0
    export PYTHONPATH=$triton
fi
cd "$root"
programs=$CARGO_TARGET_DIR/programs
tests/gpu.sh build "$programs" "${profile[@]}"
if [ "${1:-}" = reference ]; then
    CUDA_VISIBLE_DEVICES=0,1,2,3 exec tests/gpu.sh run "$programs"
fi
. tests/reference-case.sh
export "${nccl_variables[@]}"
if [ -z "$("$programs/conformance" --list --format terse "$@"; "$programs/simulated_gpu" --list --format terse "$@")" ]
then
    echo "no mode or test is called $*" >&2
    exit 2
fi
# One test at a time, because all share the simulated machine and its log.
"$programs/conformance" --test-threads=1 --skip threads:: --skip unbuffered:: --skip tcp:: "$@"
"$programs/simulated_gpu" --test-threads=1 --ignored "$@"
