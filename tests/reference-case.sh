# Sourced by the other scripts: a reference case as flags of pipeline_gpt, and the check of its metrics.

# What `launch` sets for NCCL. In a test program it cannot, since that has other threads.
nccl_variables=(CUDA_MODULE_LOADING=EAGER CUDA_DEVICE_MAX_CONNECTIONS=32 NCCL_LAUNCH_ORDER_IMPLICIT=1
    NCCL_RUNTIME_CONNECT=0 NCCL_NVLS_ENABLE=0)

# use_case NAME [DATA]: sets case_flags to a folder of tests/reference, and its data or that of the folder DATA.
use_case() {
    case_folder=tests/reference/$1
    case_flags=(--model "$case_folder" --data "tests/reference/${2:-$1}/data.jsonl" --no-shuffle --batch-size 7
        --lr 0.001 --weight-decay 0.1 --clip 1 --sample 0 --threads 1 --dtype f32 --no-save)
    [[ $1 != *dpo* ]] || case_flags+=(--beta 0.2)
    [ ! -d "$case_folder/adapter" ] || case_flags+=(--adapter "$case_folder/adapter")
}
use_case gpt2-tiny

# check_metrics FILE [TOLERANCE]: all six steps agree with transformers. The default tolerances are those of f32.
check_metrics() {
    python3 - "$1" "$case_folder/expected.json" "${2:-1e-4}" "${2:-1e-3}" <<'PYTHON'
import json, math, sys

tolerances = {"step": 0, "scored_tokens": 0, "loss": float(sys.argv[3]), "grad_norm": float(sys.argv[4])}
found = [json.loads(line) for line in open(sys.argv[1])]
for ours, theirs in zip(found, json.load(open(sys.argv[2]))["steps"], strict=True):
    for key, tolerance in tolerances.items():
        if not math.isclose(ours[key], theirs[key], rel_tol=tolerance):
            sys.exit(f"step {theirs['step']}: {key} is {ours[key]}, but should be {theirs[key]}")
PYTHON
}

# free_port: a loopback port that is free, as is the next.
free_port() {
    python3 - <<'PYTHON'
import random, socket

while True:
    port = random.randrange(10000, 19999)
    try:
        with socket.create_server(("127.0.0.1", port)), socket.create_server(("127.0.0.1", port + 1)):
            break
    except OSError:
        pass
print(port)
PYTHON
}
