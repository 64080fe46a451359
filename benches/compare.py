#!/usr/bin/env python3
"""Run Girandole and torch.distributed.pipelining in alternation, and print medians, spread and ratios.

    pip install torch
    python benches/compare.py                  # every case
    python benches/compare.py bench overhead   # some

Both sides train the same GPT-2 on random tokens in f32 with AdamW, with no dropout and no clipping, one process per
rank, over loopback. A run's figure is its median step, after two steps that are not timed.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
WARM_UP_STEPS = 2
TORCH_SCHEDULES = ["gpipe", "1f1b", "interleaved", "looped-bfs", "interleaved-zb", "zbv", "dualpipe-v"]


@dataclass(frozen=True)
class Entry:
    """One side's flags. Ratios are to the fastest of a case's baselines."""

    side: str
    flags: str
    baseline: bool = False


@dataclass(frozen=True)
class Case:
    entries: list[Entry]
    config: str = "gpt2-bench"
    changes: dict[str, int] = field(default_factory=dict)
    batch_size: int = 16
    seq_len: int = 128
    microbatches: int = 8
    steps: int = 10


def ours(*schedules: str) -> list[Entry]:
    return [Entry("girandole", f"--schedule {schedule}") for schedule in schedules]


def theirs(*schedules: str) -> list[Entry]:
    return [Entry("pytorch", f"--schedule {schedule}", baseline=True) for schedule in schedules]


def shape(width: int, heads: int, length: int, layers: int = 8) -> Case:
    changes = {"n_embd": width, "n_head": heads, "n_positions": length, "n_layer": layers}
    return Case(theirs("interleaved", "interleaved-zb", "zbv") + ours("zbv"), changes=changes, seq_len=length, steps=5)


CASES = {
    "bench": Case(theirs(*TORCH_SCHEDULES) + ours("1f1b", "zb-h2", "interleaved-zb", "zbv")),
    "narrow": shape(width=128, heads=4, length=64),
    "odd": shape(width=200, heads=5, length=100),
    "long": shape(width=192, heads=3, length=512, layers=4),
    "wide": shape(width=768, heads=12, length=96, layers=4),
    "overhead": Case(theirs("1f1b") + ours("1f1b"), "gpt2-overhead", {}, 32, 16, microbatches=32, steps=100),
    "scaling": Case(
        [Entry("girandole", "--ranks 1", baseline=True), Entry("girandole", "--ranks 1 --threads 2")]
        + ours("zbv", "zbv --transport threads")
    ),
    "partition": Case(
        [Entry("girandole", "--partition uniform", baseline=True)]
        + [Entry("girandole", f"--partition {partition}") for partition in ["6,4", "7,3", "8,2", "auto"]],
        changes={"vocab_size": 8192},
    ),
}


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def build() -> str:
    """Builds the example, and returns its path."""
    cargo = ["cargo", "build", "--release", "--example", "pipeline_gpt", "--message-format", "json"]
    messages = output_of([*cargo, "--manifest-path", str(HERE.parent / "Cargo.toml")]).splitlines()
    return next(str(path) for message in messages if (path := json.loads(message).get("executable")))


def prepare(case: Case, folder: Path) -> None:
    config = json.loads((HERE / "configs" / case.config / "config.json").read_text()) | case.changes
    (folder / "config.json").write_text(json.dumps(config))
    letters = random.Random(0).choices(range(32, 127), k=case.batch_size * case.seq_len * 8 + 1)
    (folder / "data.txt").write_bytes(bytes(letters))


def measure(program: str, case: Case, entry: Entry, folder: Path) -> tuple[float, int]:
    """Tokens per second, and the sum of the processes' peak memory in MiB."""
    sizes = f"--batch-size {case.batch_size} --seq-len {case.seq_len} --microbatches {case.microbatches}"
    flags = f"--ranks 2 --threads 1 {sizes} {entry.flags}".split()
    if entry.side == "pytorch":
        script = [sys.executable, str(HERE / "torch_pipeline.py"), str(folder / "config.json")]
        result = json.loads(output_of([*script, "--steps", str(case.steps), *flags]))
        return result["tokens_per_second"], result["peak_mib_all_ranks"]
    files = ["--model", str(folder), "--data", str(folder / "data.txt"), "--metrics", str(folder / "metrics")]
    settings = f"--transport tcp --lr 1e-4 --clip 0 --sample 0 --steps {WARM_UP_STEPS + case.steps}".split()
    memory = re.search(r"memory(.*)MiB", output_of([program, *files, *settings, *flags]))
    seconds = [json.loads(line)["seconds"] for line in (folder / "metrics").read_text().splitlines()]
    rate = case.batch_size * case.seq_len / statistics.median(seconds[WARM_UP_STEPS:])
    return rate, sum(int(peak) for peak in memory[1].split("+")) if memory else 0


def compare(program: str, name: str, runs: int) -> None:
    case = CASES[name]
    results: dict[Entry, list[tuple[float, int]]] = {entry: [] for entry in case.entries}
    with tempfile.TemporaryDirectory() as folder:
        prepare(case, Path(folder))
        for _ in range(runs):
            for entry in case.entries:
                results[entry].append(measure(program, case, entry, Path(folder)))
    medians = {entry: statistics.median(rate for rate, _ in found) for entry, found in results.items()}
    baseline = max(median for entry, median in medians.items() if entry.baseline)
    print(f"\n{name}: {case.config} {case.changes or ''} batch {case.batch_size} x {case.seq_len}, {runs} runs")
    print(f"{'':46}{'tokens/s':>9}{'least':>9}{'most':>9}{'ratio':>7}{'MiB':>7}")
    for entry, found in results.items():
        rates, peaks = zip(*found, strict=True)
        figures = f"{medians[entry]:9.0f}{min(rates):9.0f}{max(rates):9.0f}{medians[entry] / baseline:7.2f}"
        print(f"{entry.side:10}{entry.flags:36}{figures}{statistics.median(peaks):7.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=5, help="of each entry, in alternation")
    args = parser.parse_args()
    if args.runs < 1 or not set(args.cases) <= set(CASES):
        parser.error(f"give at least one run, and cases from {', '.join(CASES)}")
    program = build()
    for name in args.cases or CASES:
        compare(program, name, args.runs)


if __name__ == "__main__":
    main()
