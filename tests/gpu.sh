#!/bin/bash
# Checks the `cuda` build on real GPUs: kernels' values, the conformance suite on NCCL, and the reference cases.
#
# It needs python3 and one GPU. With fewer than four, ranks share them by posing as separate hosts, which checks
# correctness and says nothing of speed.
#
#   tests/gpu.sh                              builds, and runs on the GPUs
#   tests/gpu.sh build FOLDER [CARGO_FLAGS]   only builds, which needs the CUDA toolkit and NCCL but no GPU
#   tests/gpu.sh run FOLDER [STEP...]         only runs, which needs no Rust: values, conformance, reference, outputs
#   tests/gpu.sh tcp                          the steps that a CPU can run, to check this script
set -euo pipefail
mode=${1:-all}
programs=$(realpath -m "${2:-${CARGO_TARGET_DIR:-$(dirname "$0")/../target}/gpu-programs}")
cd "$(dirname "$0")/.."
. tests/reference-case.sh

# build CARGO_FLAG...: puts the programs into their folder.
build() {
    mkdir -p "$programs"
    cargo build --workspace --example pipeline_gpt --example time_kernels --test conformance --test simulated_gpu "$@" \
        --message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' |
        while read -r path; do
            name=${path##*/}
            cp "$path" "$programs/partial.$$"
            mv "$programs/partial.$$" "$programs/${name%-*}"
        done
}

build_for_gpus() {
    build --features cuda "$@"
    if python3 -c 'import triton' 2> /dev/null; then
        python3 tests/simulated_gpu/values/triton_kernels.py "$programs"
    fi
}

# Starts the ranks by hand, since our launcher would end the job at the first failure that a test provokes.
on_four_ranks() {
    local port failed=0 processes=()
    port=$(free_port)
    for rank in 0 1 2 3; do
        local settings=(RANK=$rank WORLD_SIZE=4 MASTER_PORT="$port")
        ((gpus >= 4)) || settings+=(NCCL_HOSTID=rank$rank NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1)
        env "${settings[@]}" "$@" > "$scratch/rank-$rank" 2>&1 &
        processes+=($!)
    done
    for process in "${processes[@]}"; do wait "$process" || failed=1; done
    ((failed == 0)) || { tail -n 100 "$scratch"/rank-*; return 1; }
}

passed() {
    echo "ok: $* ($((SECONDS - since)) s)"
    since=$SECONDS
}

step_values() {
    local skip=()
    if [ ! -e "$programs/triton_matmul.ptx" ]; then
        skip=(--skip triton)
        echo "skipped: Triton's kernels, since the build did not find Triton"
    fi
    "$programs/simulated_gpu" --test-threads=1 --ignored values:: "${skip[@]}"
    passed "kernels' values"
}

step_conformance() {
    local names failures=()
    names=$("$programs/conformance" --list "$transport::" | sed -n 's/: test$//p')
    [ -n "$names" ] || { echo "the suite has no case for $transport" >&2; exit 1; }
    for name in $names; do
        if on_four_ranks "${nccl_variables[@]}" "$programs/conformance" --exact "$name" --nocapture; then
            passed "$name"
        else
            failures+=("$name")
        fi
    done
    ((${#failures[@]} == 0)) || { echo "failed: ${failures[*]}" >&2; exit 1; }
}

train() {
    on_four_ranks "$programs/pipeline_gpt" "${case_flags[@]}" --transport "$transport" --microbatches 3,1,3 "$@"
}

train_on_cpu() {
    "$programs/pipeline_gpt" "${case_flags[@]}" --ranks 3 "$@" > "$scratch/cpu" 2>&1 || { cat "$scratch/cpu"; exit 1; }
}

# check_case NAME LAYOUT: six steps give transformers' figures. A layout is a schedule, and then any flags.
check_case() {
    use_case "$1"
    # shellcheck disable=SC2086 # A layout is several words.
    train --schedule $2 --steps 6 --metrics "$scratch/metrics"
    check_metrics "$scratch/metrics" "$([[ $2 != *bf16 ]] || echo 2e-2)"
    passed "$1 with $2"
}

step_reference() {
    for name in gpt2-tiny llama-tiny; do
        for layout in gpipe "1f1b --microbatches auto" zbv "1f1b --microbatches 3 --replicas 2 --recompute" \
            "zbv --dtype bf16"; do
            check_case $name "$layout"
        done
    done
    check_case llama-tiny "1f1b --composed"
    check_case gpt2-tiny "auto --microbatches auto --replicas 2 --memory 1000KiB --dtype bf16"
    check_case llama-tiny "zb-h2 --recompute-layers 1-3,6,9"
    for name in qwen2-tiny qwen3-tiny mistral-tiny llama-lora; do
        check_case $name 1f1b
        check_case $name "zbv --microbatches auto --replicas 2 --dtype bf16"
    done
    check_case llama-long 1f1b
    check_case llama-long "zb-h1 --microbatches auto --dtype bf16"
}

step_outputs() {
    use_case gpt2-tiny
    local resume=(--checkpoint "$scratch/checkpoint" --resume --metrics "$scratch/resumed")
    train --steps 2 "${resume[@]}"
    train_on_cpu --steps 4 "${resume[@]}"
    grep -q 'resuming after step 2' "$scratch/cpu"
    train --steps 6 "${resume[@]}" --partition auto --trace "$scratch/trace.json"
    grep -q 'resuming after step 4' "$scratch/rank-0"
    check_metrics "$scratch/resumed"
    python3 - "$scratch/trace.json" <<'PYTHON'
import json, sys

spans = [event for event in json.load(open(sys.argv[1]))["traceEvents"] if event["ph"] == "X"]
if len({span["pid"] for span in spans if span["dur"] > 0}) != 4:
    sys.exit("the trace lacks a rank's actions")
PYTHON
    passed "checkpoints from and to the CPU, --partition auto and --trace"

    use_case llama-tiny
    local outputs=(--steps 2 --eval-fraction 0.3 --sample 12)
    train "${outputs[@]}" --microbatches 3 --export "$scratch/export"
    grep -aE -A 100 '^sample' "$scratch/rank-0" > "$scratch/sample"
    grep -a '^held out' "$scratch/rank-0" > "$scratch/held-out"
    train_on_cpu "${outputs[@]}"
    grep -aE -A 100 '^sample' "$scratch/cpu" | diff -a "$scratch/sample" -
    grep -a '^held out' "$scratch/cpu" | diff "$scratch/held-out" -
    train_on_cpu --model "$scratch/export" --steps 0 --eval-fraction 0.3
    grep -qaF "$(cut -d ' ' -f 1-7 "$scratch/held-out") after" "$scratch/cpu"
    passed "evaluation, --sample and --export, as on the CPU"

    use_case llama-lora
    train --steps 2 --replicas 2 --microbatches 3 --lora-dropout 0.2 --export "$scratch/merged" --merge
    train_on_cpu --steps 2 --lora-dropout 0.2 --export "$scratch/adapter"
    local evaluate=(--steps 0 --eval-fraction 0.3)
    train_on_cpu --adapter "$scratch/adapter" "${evaluate[@]}"
    grep -a '^held out' "$scratch/cpu" > "$scratch/held-out"
    use_case llama-tiny
    train_on_cpu --model "$scratch/merged" --data tests/reference/llama-lora/data.jsonl "${evaluate[@]}"
    grep -a '^held out' "$scratch/cpu" | diff "$scratch/held-out" -
    passed "an adapter with dropout and --merge, as on the CPU"
}

transport=nccl gpus=4 steps=(values conformance reference outputs)
case $mode in
all | nccl) build_for_gpus ;;
build) build_for_gpus "${@:3}"; exit ;;
run) (($# <= 2)) || steps=("${@:3}") ;;
tcp) build; transport=tcp steps=("${steps[@]:1}") ;;
*) sed -n '7,10s/^# *//p' "$0" >&2; exit 2 ;;
esac
if [ $transport = nccl ]; then
    listed=${CUDA_VISIBLE_DEVICES:-$(nvidia-smi --query-gpu=index --format=csv,noheader)}
    gpus=$(wc -w <<< "${listed//,/ }")
    echo "GPUs: $gpus"
fi
scratch=$(mktemp -d) since=$SECONDS
trap 'kill $(jobs -p) 2> /dev/null || true; rm -r "$scratch"' EXIT
for step in "${steps[@]}"; do "step_$step"; done
