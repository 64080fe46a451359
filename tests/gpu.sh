#!/bin/bash
# Runs the conformance suite and the reference case on real NCCL, with four ranks.
#
# It needs the CUDA toolkit, NCCL, python3 and one GPU. With fewer than four GPUs, ranks share them by posing as
# separate hosts, which checks correctness and says nothing of speed.
#
#   tests/gpu.sh          on the GPUs
#   tests/gpu.sh tcp      the same steps on the CPU, to check this script
set -euo pipefail
cd "$(dirname "$0")/.."
. tests/reference-case.sh

transport=${1:-nccl} features=() share=no
if [ "$transport" = nccl ]; then
    features=(--features cuda)
    export GIRANDOLE_TEST_GPU=1
    gpus=$(nvidia-smi --list-gpus | wc -l)
    [ -z "${CUDA_VISIBLE_DEVICES:-}" ] || gpus=$(tr , '\n' <<< "$CUDA_VISIBLE_DEVICES" | wc -l)
    echo "GPUs: $gpus"
    ((gpus >= 4)) || share=yes
fi

cargo build --workspace --examples "${features[@]}"
gpt=${CARGO_TARGET_DIR:-target}/debug/examples/pipeline_gpt
suite=$(cargo test --workspace "${features[@]}" --test conformance --no-run --message-format json-render-diagnostics |
    sed -n 's/.*"executable":"\([^"]*conformance-[^"]*\)".*/\1/p')
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2> /dev/null || true; rm -r "$scratch"' EXIT

# Starts the ranks by hand, since our launcher would end the job at the first failure that a test provokes.
on_four_ranks() {
    local port failed=0 processes=()
    port=$(free_port)
    for rank in 0 1 2 3; do
        local settings=(RANK=$rank WORLD_SIZE=4 MASTER_PORT="$port")
        [ $share = no ] || settings+=(NCCL_HOSTID=rank$rank NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1)
        env "${settings[@]}" "$@" > "$scratch/rank-$rank" 2>&1 &
        processes+=($!)
    done
    for process in "${processes[@]}"; do wait "$process" || failed=1; done
    ((failed == 0)) || { tail -n 100 "$scratch"/rank-*; exit 1; }
}

for name in $("$suite" --list "$transport::" | sed -n 's/: test$//p'); do
    on_four_ranks "$suite" --exact "$name" --nocapture
    echo "ok: $name"
    cases=$((${cases:-0} + 1))
done
((${cases:-0} > 0)) || { echo "the suite has no case for $transport" >&2; exit 1; }

for layout in {gpipe,1f1b,zbv}" --microbatches 3,1,3" "1f1b --microbatches 3 --replicas 2 --recompute"; do
    # shellcheck disable=SC2086 # A layout is several words.
    on_four_ranks "$gpt" "${case_flags[@]}" --transport "$transport" --schedule $layout \
        --steps 6 --metrics "$scratch/metrics"
    check_metrics "$scratch/metrics"
    echo "ok: the reference case with $layout"
done
