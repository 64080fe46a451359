#!/usr/bin/env python3
"""Print for how long a save of SmolLM2's shape stops training: in the background, and at once.

`--host-memory` leaves the second no room for a copy. The time is rank 0's to start a save, to copy what is
unwritten at the next update, and to publish it.
"""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from running import build, write_inputs

UNITS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1.0}


def stops(programs: Path, folder: Path, flags: str) -> list[float]:
    """The seconds of the saves after steps 6 and 12. The one that ends the run is left out."""
    with tempfile.TemporaryDirectory(dir=folder) as checkpoints:
        command = [str(programs / "pipeline_gpt"), "--model", str(folder), "--data", str(folder / "data.txt")]
        command += f"--batch-size 4 --seq-len 64 --steps 17 --sample 0 --no-save --checkpoint-every 6 {flags}".split()
        variables = os.environ | {"RUST_LOG": "girandole_runtime=info", "NO_COLOR": "1"}
        done = subprocess.run(
            [*command, "--checkpoint", checkpoints], capture_output=True, text=True, env=variables, check=True
        )
    seconds, step = [0.0] * 18, 0
    for activity, number, unit in re.findall(r'rank=0 activity="([^"]*)"}: .*time.busy=([\d.]+)(\S+)', done.stderr):
        step += activity == "finishing a step"
        seconds[step] += float(number) * UNITS[unit] if activity == "saving a checkpoint" else 0
    return [sum(seconds[6:12]), sum(seconds[12:17])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--programs", type=Path, help="the folder of a built pipeline_gpt")
    args = parser.parse_args()
    programs = args.programs or build(["pipeline_gpt"])
    sides = {"in the background": "", "at once": "--host-memory 3500MiB"}
    found: dict[str, list[float]] = {side: [] for side in sides}
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder), "smollm2-shape", {}, 10_000)
        for side in [*sides] * args.runs:
            found[side] += stops(programs, Path(folder), sides[side])
    for side, all_of in found.items():
        print(f"{side}: {statistics.median(all_of):.2f} s ({min(all_of):.2f} to {max(all_of):.2f})")


if __name__ == "__main__":
    main()
