#!/usr/bin/env python3
"""Check and time Girandole on this host's GPUs, beside PyTorch. It needs no Rust and no network.

The parts, the most telling first:

  first   kernels' values at full size, compute-sanitizer, and whole steps
  tuning  the kernels' times, in other tile sizes too, and other microbatches
  ranks   the reference cases, the commands and the conformance suite on four ranks, and steps on several GPUs

Each case has a time limit, and a failure stops nothing else. A part ends within 8 minutes, and names the cases that it
had no time for. A log for each part and figures.jsonl are appended to as the cases go.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from cases import PARTS, Case
from host import environment, is_rehearsal, record
from summary import summarise

PART_SECONDS = 465
# Between asking a case to end and killing it.
GRACE_SECONDS = 3


def end(process: subprocess.Popen[bytes]) -> None:
    """Ends a case and all that it has started."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        try:
            os.killpg(process.pid, number)
            process.wait(GRACE_SECONDS)
        except (ProcessLookupError, subprocess.TimeoutExpired):
            pass


def outcome_of(case: Case, seconds: float, log_path: Path) -> str:
    if case.lacking:
        return f"skipped: {case.lacking}"
    if seconds < min(case.seconds, 20):
        return "skipped: no time was left"
    variables = environment(**case.variables) if case.is_ours else os.environ | case.variables
    with log_path.open("a") as log:
        print(f"\n== {case.name}: {' '.join(case.command)}", file=log, flush=True)
        try:
            process = subprocess.Popen(
                case.command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            return f"failed: {error}"
    try:
        return "ok" if process.wait(seconds) == 0 else f"failed: exit code {process.returncode}"
    except subprocess.TimeoutExpired:
        return f"failed: still running after {seconds:.0f} s"
    finally:
        end(process)


def run_part(cases: list[Case], log_path: Path) -> Counter[str]:
    start, counts = time.monotonic(), Counter[str]()
    for case in cases:
        os.environ["CASE"], began = case.name, time.monotonic()
        # The simulated driver is far slower than a GPU.
        seconds = 10 * case.seconds if is_rehearsal() else min(case.seconds, PART_SECONDS - (began - start))
        outcome = outcome_of(case, seconds, log_path)
        record(outcome=outcome, seconds=round(time.monotonic() - began, 1))
        if outcome.startswith("failed") and log_path.exists():
            print(*log_path.read_text(errors="replace").splitlines()[-15:], sep="\n", flush=True)
        counts[outcome.split(":")[0]] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser("run", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a part, or the start of cases' names (default: all)")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for logs and figures")
    parser.add_argument("--runs", type=int, default=1, help="of the chosen cases, in alternation")
    parser.add_argument("--list", action="store_true", help="print the cases and their limits, and run nothing")
    parser.add_argument("--rehearse", metavar="FOLDER", help="use the simulated driver there, the CPU and small sizes")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    if args.rehearse:
        os.environ |= {"REHEARSAL_DRIVER": str(Path(args.rehearse).resolve()), "CUDA_VISIBLE_DEVICES": "0,1,2,3"}

    parts = {part: cases() for part, cases in PARTS.items()}
    for name in args.names:
        if name not in parts and not any(case.name.startswith(name) for cases in parts.values() for case in cases):
            parser.error(f"no part or case is called {name}: see --list")
    for part, cases in parts.items():
        if args.names and part not in args.names:
            cases[:] = [case for case in cases if case.name.startswith(tuple(args.names))]
    if args.list:
        print(*(f"{part:7}{case.seconds:4} s  {case.name}" for part in parts for case in parts[part]), sep="\n")
        return

    args.out.mkdir(parents=True, exist_ok=True)
    figures = args.out.resolve() / "figures.jsonl"
    earlier = len(figures.read_text().splitlines()) if figures.exists() else 0
    os.environ |= {"FIGURES": str(figures), "PYTHONUNBUFFERED": "1"}
    # So that the case under way is ended too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    counts = sum(
        (run_part(cases * args.runs, args.out / f"{part}.log") for part, cases in parts.items()), Counter[str]()
    )
    summarise([json.loads(line) for line in figures.read_text().splitlines()[earlier:]])
    print("\n" + ", ".join(f"{count} {outcome}" for outcome, count in counts.items()), f"in {args.out}")
    sys.exit(1 if counts["failed"] else 0)


if __name__ == "__main__":
    main()
