#!/bin/bash
# Runs the real `cuda` build on the simulated driver. It needs Linux, g++ and python3 with pip, and no GPU.
#
#   tests/simulated-gpu.sh [FILTER]      the conformance suite on NCCL, and tests/simulated_gpu
#   tests/simulated-gpu.sh reference     the part `ranks` of tests/gpu.sh, one process a rank
#   tests/simulated-gpu.sh rehearse [FILE.tar.xz] [NAME...]
#                                        all parts of that archive or of a dev build, with PyTorch on the CPU
#   tests/simulated-gpu.sh gpt FLAGS     pipeline_gpt --device cuda FLAGS, with --no-save unless they have --output
#   tests/simulated-gpu.sh count FLAGS   the same with no kernel run, and then each rank's totals as JSON
#   tests/simulated-gpu.sh plant [NAME]  plants faults in the kernels, and fails unless the tests catch each
#   tests/simulated-gpu.sh clippy        lints the `cuda` build
#   tests/simulated-gpu.sh assemble      fails on a warning, a register spill or an atomic operation in our kernels
set -euo pipefail
mode=${1:-}

if [ "$mode" = count ] && printf '%s\n' "${@:2}" | grep -qE '^--(output|checkpoint|export)(=|$)'; then
    echo "count computes nothing, so --output, --checkpoint and --export would save weights of zeros" >&2
    exit 2
fi
. "$(dirname "$0")/gpu/build.sh"
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

if [ "$mode" = clippy ]; then
    cargo clippy "${cuda_build[@]}" --all-targets -- -D warnings
    exit
fi

if [ "$mode" = assemble ]; then
    for source in "$root"/kernels/cuda/*.cu; do
        "$SIMULATED_NVCC" -std=c++17 -arch=compute_80 --ptx -Werror all-warnings -o "$scratch/own.ptx" "$source"
        if grep -E '^\s*(@\S+\s+)?(atom|red)\.' "$scratch/own.ptx"; then exit 1; fi
        printf '%s\n' sm_{80,89,90,120} | xargs -P "$(nproc)" -I CARD "$SIMULATED_NVCC" -arch=CARD --cubin \
            -Xptxas --warn-on-spills,--warning-as-error -o /dev/null "$scratch/own.ptx"
    done
    exit
fi

build_driver
# It would hide simulated GPUs as it does real ones.
unset CUDA_VISIBLE_DEVICES

if [ "$mode" = reference ] || [ "$mode" = rehearse ]; then
    if [[ ${2:-} == *.tar.xz ]]; then
        tar --extract --file "$2" --directory "$scratch"
        shift
    else
        build_folder "$scratch"
    fi
    [ "$mode" = rehearse ] || set -- "$mode" ranks
    "$scratch/run" --rehearse "$driver" --out "$CARGO_TARGET_DIR/rehearsal" "${@:2}"
    exit
fi

export LD_LIBRARY_PATH=$driver${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
if [ "$mode" = gpt ] || [ "$mode" = count ]; then
    cargo build "${cuda_build[@]}" --example pipeline_gpt
    export SIMULATED_GPUS=${SIMULATED_GPUS:-2}
    [ "$mode" = gpt ] || export SIMULATED_COUNT_INTO=$scratch
    [[ " $* " == *" --output"* ]] || set -- "$@" --no-save
    "$CARGO_TARGET_DIR/debug/examples/pipeline_gpt" --device cuda "${@:2}"
    [[ $mode == gpt || " $* " == *" --help "* || " $* " == *" -h "* ]] || echo "[$(paste -d , "$scratch"/*.json)]"
    exit
fi

cd "$root"
programs=$CARGO_TARGET_DIR/programs
build_programs "$programs"
. tests/reference-case.sh
export "${nccl_variables[@]}"
if [ "$mode" = plant ]; then
    python3 tests/simulated_gpu/plant_faults.py "$SIMULATED_NVCC" "$programs/simulated_gpu" "${@:2}"
    exit
fi
if [ -z "$("$programs/conformance" --list --format terse "$@"; "$programs/simulated_gpu" --list --format terse "$@")" ]
then
    echo "no mode or test is called $*" >&2
    exit 2
fi
# One test at a time, because all share the simulated machine and its log.
"$programs/conformance" --test-threads=1 --skip threads:: --skip unbuffered:: --skip tcp:: "$@"
run_tests() { "$programs/simulated_gpu" --test-threads=1 --ignored "$@"; }
if (($#)); then
    run_tests "$@"
    exit
fi
# Most have no deadlines, so they run in two processes, each with a machine of its own.
beside=(forecasts:: offload::) with_deadlines=(overlap:: streams:: errors::transfers_in_flight)
run_tests "${beside[@]}" > "$scratch/beside" 2>&1 &
status=0
run_tests "${beside[@]/#/--skip=}" "${with_deadlines[@]/#/--skip=}" || status=$?
wait $! || status=$?
cat "$scratch/beside"
((status == 0)) || exit "$status"
run_tests "${with_deadlines[@]}"
