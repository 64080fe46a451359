#!/bin/bash
# One job on four ranks, as run.py starts it: `ranks.sh FUNCTION [ARGUMENT...]`.
#
# With fewer than four GPUS, ranks share them by posing as separate hosts, which checks correctness and says nothing of
# speed.
set -euo pipefail
cd "$(dirname "$0")/../.."
. tests/reference-case.sh
programs=$PWD/programs

# Starts the ranks by hand, since our launcher would end the job at the first failure that a test provokes.
on_four_ranks() {
    local port failed=0 processes=()
    port=$(free_port)
    for rank in 0 1 2 3; do
        local settings=(RANK=$rank WORLD_SIZE=4 MASTER_PORT="$port")
        ((GPUS >= 4)) || settings+=(NCCL_HOSTID=rank$rank NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1)
        env "${settings[@]}" "$@" > "$scratch/rank-$rank" 2>&1 &
        processes+=($!)
    done
    for process in "${processes[@]}"; do wait "$process" || failed=1; done
    ((failed == 0))
}

conformance() {
    on_four_ranks "${nccl_variables[@]}" "$programs/conformance" --exact "$1" --nocapture
}

train() {
    on_four_ranks "$programs/pipeline_gpt" "${case_flags[@]}" --device cuda --microbatches 3,1,3 "$@"
}

train_on_cpu() {
    "$programs/pipeline_gpt" "${case_flags[@]}" --ranks 3 "$@" > "$scratch/cpu" 2>&1 || { cat "$scratch/cpu"; exit 1; }
}

# reference NAME LAYOUT: six steps give transformers' figures. A layout is a schedule, and then any flags.
reference() {
    use_case "$1"
    # shellcheck disable=SC2086 # A layout is several words.
    train --schedule $2 --steps 6 --metrics "$scratch/metrics"
    check_metrics "$scratch/metrics" "$([[ $2 != *bf16* ]] || echo 2e-2)"
}

# Checkpoints from and to the CPU, --partition auto and --trace.
checkpoints() {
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
}

# Evaluation, --sample and --export give what they do on the CPU.
outputs() {
    use_case llama-tiny
    local outputs=(--steps 2 --eval-fraction 0.3 --sample 12)
    train "${outputs[@]}" --microbatches 3 --export "$scratch/export"
    grep -aE -A 100 '^sample' "$scratch/rank-0" > "$scratch/sample"
    grep -a '^held out' "$scratch/rank-0" > "$scratch/held-out"
    train_on_cpu "${outputs[@]}"
    grep -aE -A 100 '^sample' "$scratch/cpu" | diff -a "$scratch/sample" -
    grep -a '^held out' "$scratch/cpu" | diff "$scratch/held-out" -
    train_on_cpu --model "$scratch/export" --steps 0 --eval-fraction 0.3
    grep -qaF "$(tail -n 1 "$scratch/held-out" | cut -d ' ' -f 1-7) before" "$scratch/cpu"
}

# So does an adapter with dropout and --merge.
adapter() {
    use_case llama-lora
    train --steps 2 --replicas 2 --microbatches 3 --lora-dropout 0.2 --export "$scratch/merged" --merge
    train_on_cpu --steps 2 --lora-dropout 0.2 --export "$scratch/adapter"
    local evaluate=(--steps 0 --eval-fraction 0.3)
    train_on_cpu --adapter "$scratch/adapter" "${evaluate[@]}"
    grep -a '^held out' "$scratch/cpu" > "$scratch/held-out"
    use_case llama-tiny llama-lora
    train_on_cpu --model "$scratch/merged" "${evaluate[@]}"
    grep -a '^held out' "$scratch/cpu" | diff "$scratch/held-out" -
}

scratch=$(mktemp -d)
# Also after a signal, so that a job that hangs shows what its ranks had said.
trap 'status=$?; ((status == 0)) || tail -n 100 "$scratch"/rank-* || true; rm -r "$scratch"; exit $status' EXIT
trap 'exit 143' TERM
"$@"
