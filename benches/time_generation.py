#!/usr/bin/env python3
"""The time of an early and of a late token in `girandole generate`. Each is the median of the 11 tokens around it."""

import argparse
import re
import statistics
import subprocess
import sys
from pathlib import Path

import running

EARLY, LATE = 10, 500
# Greedy decoding goes on counting, and so never draws an end token.
PROMPT = "1, 2, 3, 4, 5,"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--program", type=Path, help="a build of girandole; by default one is made for release")
    args = parser.parse_args()
    program = args.program or running.build(["pipeline_gpt"]).parent / "girandole"
    command = [str(program), "generate", "--model", args.model, "--prompt", PROMPT, "--tokens", str(LATE + 5)]
    for ranks in [1, 2] * args.runs:
        done = subprocess.run([*command, "--timings", "--ranks", str(ranks)], capture_output=True, check=False)
        seconds = [float(text) for text in re.findall(rb"took (\S+) s", done.stderr)]
        if len(seconds) < LATE + 5:
            sys.exit(f"it stopped after {len(seconds)} tokens:\n{done.stderr[-500:].decode(errors='replace')}")
        early, late = (1e3 * statistics.median(seconds[token - 6 : token + 5]) for token in (EARLY, LATE))
        print(f"--ranks {ranks}: token {EARLY} {early:.1f} ms, token {LATE} {late:.1f} ms, {late / early:.2f} times")


if __name__ == "__main__":
    main()
