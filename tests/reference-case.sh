# Sourced by launchers.sh and gpu.sh: the reference case as flags of pipeline_gpt, and the check of its metrics.

case_folder=tests/reference/gpt2-tiny
case_flags=(--model "$case_folder" --data "$case_folder/data.jsonl" --no-shuffle --batch-size 7
    --lr 0.001 --weight-decay 0.1 --clip 1 --sample 0 --threads 1)

# check_metrics FILE: all six steps agree with transformers.
check_metrics() {
    python3 - "$1" "$case_folder/expected.json" <<'PYTHON'
import json, math, sys

found = [json.loads(line) for line in open(sys.argv[1])]
for ours, theirs in zip(found, json.load(open(sys.argv[2]))["steps"], strict=True):
    for key, tolerance in ("step", 0), ("scored_tokens", 0), ("loss", 1e-4), ("grad_norm", 1e-3):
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
