#!/bin/bash
# Runs pipeline_gpt under real launchers: the reference case must match, and a lost rank must be named in time.
#
#   tests/launchers.sh [self] [run] [torchrun] [mpirun] [hosts]      all by default
#
# It needs Linux and python3. torchrun and mpirun come from PATH. `hosts` needs root and iproute2, for two network
# namespaces that stand for two hosts.
set -euo pipefail
cd "$(dirname "$0")/.."
. tests/reference-case.sh

cargo build --workspace --bins --examples
girandole=${CARGO_TARGET_DIR:-target}/debug/girandole
gpt=("${CARGO_TARGET_DIR:-target}/debug/examples/pipeline_gpt" "${case_flags[@]}" --microbatches 3,1,3)
scratch=$(mktemp -d)
log=$scratch/log metrics=$scratch/metrics
timeout=3 launchers=() workers=() namespaces=()

clean_up() {
    kill -KILL "${launchers[@]}" "${workers[@]}" 2> /dev/null || true
    for namespace in "${namespaces[@]}"; do ip netns delete "$namespace"; done
    rm -r "$scratch"
}
trap clean_up EXIT

fail() {
    cat "$log" >&2
    echo "FAILED: $scene: $1" >&2
    exit 1
}

# Starts a launcher in the background.
spawn() {
    "$@" >> "$log" 2>&1 < /dev/null &
    launchers+=($!)
}

# Each of these starts four ranks with the given flags.
on_self() { spawn "${gpt[@]}" --ranks 4 --transport tcp "$@"; }
on_run() { spawn "$girandole" run --nproc 4 -- "${gpt[@]}" "$@"; }
on_torchrun() { spawn torchrun --nproc-per-node 4 --master-port "$(free_port)" --no-python "${gpt[@]}" "$@"; }
on_mpirun() { spawn mpirun --allow-run-as-root --oversubscribe -np 4 "${gpt[@]}" "$@"; }
on_host() {
    spawn ip netns exec "${namespaces[$1]}" env GIRANDOLE_TOKEN=secret "$girandole" run --nproc 2 --nnodes 2 \
        --node-rank "$1" --master 10.77.0.1:29500 -- "${gpt[@]}" "${@:2}"
}
on_hosts() { on_host 1 "$@" && on_host 0 "$@"; }

make_hosts() {
    for index in 0 1; do
        ip netns add "girandole-$$-$index"
        namespaces+=("girandole-$$-$index")
    done
    ip link add wire netns "${namespaces[0]}" type veth peer name wire netns "${namespaces[1]}"
    for index in 0 1; do
        ip -n "${namespaces[index]}" address add "10.77.0.$((index + 1))/24" dev wire
        ip -n "${namespaces[index]}" link set lo up
        ip -n "${namespaces[index]}" link set wire up
    done
}

begin() {
    scene=$1 launchers=() workers=()
    rm -f "$metrics"
    : > "$log"
}

now() { date +%s%3N; }
is_running() { ps -o stat= -p "$1" | grep -qv Z; }
none_running() { for process in "$@"; do ! is_running "$process" || return 1; done; }

# within SECONDS WHAT COMMAND...: waits for COMMAND to succeed, counting from $start.
within() {
    until "${@:3}"; do
        (($(now) - start < $1 * 1000)) || fail "$2 took more than $1 s"
        sleep 0.02
    done
}

# Waits until the job trains, and fills `workers` by rank.
find_workers() {
    start=$(now)
    within 120 "the first step" test -s "$metrics"
    for process in $(pgrep -P "$(IFS=, && echo "${launchers[*]}")"); do
        rank=$(tr '\0' '\n' < "/proc/$process/environ" | sed -n 's/^\(OMPI_COMM_WORLD_\)\?RANK=//p')
        [ -z "$rank" ] || workers[rank]=$process
    done
    ((${#workers[@]} == 4)) || fail "found ${#workers[@]} workers"
    start=$(now)
}

expect_match() {
    start=$(now)
    within 120 "the job" none_running "${launchers[@]}"
    for launcher in "${launchers[@]}"; do wait "$launcher" || fail "exit code $?"; done
    check_metrics "$metrics" || fail "wrong metrics"
    echo "ok: $scene"
}

# expect_blame SECONDS RANKS: the job ends with an error, and the lines `rank N failed` name exactly RANKS.
expect_blame() {
    within "$1" "the end of the job" none_running "${launchers[@]}" "${workers[@]}"
    local took=$(($(now) - start))
    for launcher in "${launchers[@]}"; do ! wait "$launcher" || fail "exit code 0"; done
    local named
    named=$(sed -n 's/^rank \([0-9]*\) failed.*/\1/p' "$log" | sort | xargs)
    [[ $named =~ ^$2$ ]] || fail "the report names '$named' instead of '$2'"
    echo "ok: $scene ($took ms)"
}

test_launcher() {
    local endless=(--steps 1000000 --metrics "$metrics")
    begin "$1: the reference case"
    "on_$1" --steps 6 --metrics "$metrics"
    expect_match

    for victim in 2 0; do
        begin "$1: rank $victim is killed"
        "on_$1" "${endless[@]}"
        find_workers
        kill -KILL "${workers[victim]}"
        # It does so itself, but seldom this soon.
        [ "$1" != torchrun ] || kill -TERM "${workers[@]}" 2> /dev/null || true
        within 2 "the end of the workers" none_running "${workers[@]}"
        # Other launchers take their own time to wind up.
        expect_blame "$([[ $1 =~ torchrun|mpirun ]] && echo 20 || echo 2)" "$victim"

        begin "$1: rank $victim is stopped"
        "on_$1" "${endless[@]}" --timeout $timeout
        find_workers
        kill -STOP "${workers[victim]}"
        if [ "$1" = torchrun ]; then
            # It would wait half a minute for the stopped process to obey SIGTERM.
            within $((timeout + 5)) "the end of the others" none_running "${workers[1]}" "${workers[3]}"
            kill -CONT "${workers[victim]}"
        fi
        expect_blame $((timeout + 7)) "$victim"
    done

    if [[ $1 =~ torchrun|mpirun ]]; then
        begin "$1: SIGTERM ends the workers"
        "on_$1" "${endless[@]}"
        find_workers
        kill -TERM "${workers[@]}"
        within 2 "the end of the workers" none_running "${workers[@]}"
        within 20 "the end of the job" none_running "${launchers[@]}"
        echo "ok: $scene"
        return
    fi
    begin "$1: the launcher is killed"
    "on_$1" "${endless[@]}"
    find_workers
    disown "${launchers[@]}"
    kill -KILL "${launchers[@]}"
    within 2 "the end of the workers" none_running "${workers[@]}"
    echo "ok: $scene"
}

test_restart() {
    begin "run: a restart carries the job through a failure"
    # The first time round, rank 1 dies once the others have had time to start.
    spawn "$girandole" run --nproc 4 --max-restarts 1 -- sh -c \
        'if [ "$RANK" = 1 ] && mkdir "$0" 2> /dev/null; then sleep 1; kill -KILL $$; fi; exec "$@"' \
        "$scratch/once" "${gpt[@]}" --steps 6 --metrics "$metrics"
    expect_match
    grep -q '^rank 1 failed' "$log" || fail "nothing failed"

    begin "run: exit code 2 is passed on, with no restart"
    local code=0
    "$girandole" run --nproc 2 --max-restarts 3 -- "${gpt[@]}" --no-such-flag 2> "$log" || code=$?
    ((code == 2)) && ! grep -q restarting "$log" || fail "exit code $code"
    echo "ok: $scene"
}

test_hosts_apart() {
    begin "hosts: the second host never joins"
    start=$(now)
    on_host 0 --timeout $timeout
    expect_blame $((timeout + 5)) 2

    begin "hosts: the link is cut"
    on_hosts --steps 1000000 --metrics "$metrics" --timeout $timeout
    find_workers
    ip -n "${namespaces[1]}" link set wire down
    expect_blame $((timeout + 5)) '[23]'
}

(($# > 0)) || set -- self run torchrun mpirun hosts
for launcher_name in "$@"; do
    [ "$launcher_name" != hosts ] || make_hosts
    test_launcher "$launcher_name"
    [ "$launcher_name" != run ] || test_restart
    [ "$launcher_name" != hosts ] || test_hosts_apart
done
launchers=() workers=()
