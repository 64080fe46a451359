#!/usr/bin/env python3
"""Run Girandole and PyTorch in alternation, and print medians, spread and ratios.

    pip install peft torch transformers
    python benches/compare.py                  # every case, on 2 CPU cores
    python benches/compare.py bench overhead   # some

Both sides train the same model on random tokens with AdamW, with no dropout and no clipping. A run's figure is its
median step, after one or two steps that are not timed.
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import make_ragged
from running import build, run_ours, run_script, write_inputs

TWO_PROCESSES = "--ranks 2 --threads 1 --microbatches 8"


@dataclass(frozen=True)
class Entry:
    """One side's flags. Ratios are to the fastest of a case's baselines."""

    side: str
    flags: str
    baseline: bool = False
    data: str = "data.txt"


@dataclass(frozen=True)
class Case:
    entries: list[Entry]
    config: str = "gpt2-bench"
    changes: dict[str, int] = field(default_factory=dict)
    batch_size: int = 16
    seq_len: int = 128
    steps: int = 10
    untimed: int = 2


def ours(*flags: str, baseline: bool = False) -> list[Entry]:
    return [Entry("girandole", each, baseline) for each in flags]


def over_tcp(*schedules: str, baseline: bool = False) -> list[Entry]:
    return ours(*(f"{TWO_PROCESSES} --transport tcp --schedule {name}" for name in schedules), baseline=baseline)


def pipelining(*schedules: str) -> list[Entry]:
    return [Entry("pipelining", f"{TWO_PROCESSES} --schedule {name}", baseline=True) for name in schedules]


def shape(width: int, heads: int, length: int, layers: int = 8) -> Case:
    changes = {"n_embd": width, "n_head": heads, "n_positions": length, "n_layer": layers}
    entries = pipelining("interleaved", "interleaved-zb", "zbv") + over_tcp("zbv")
    return Case(entries, changes=changes, seq_len=length, steps=5)


def beside_transformers(config: str, length: int) -> Case:
    entries = [Entry("transformers", "--threads 2", baseline=True), *ours("")]
    return Case(entries, config, batch_size=4, seq_len=length, steps=2, untimed=1)


def first_is_baseline(*flags: str) -> list[Entry]:
    return ours(flags[0], baseline=True) + ours(*flags[1:])


CASES = {
    "bench": Case(pipelining("1f1b", "interleaved", "interleaved-zb", "zbv") + ours("") + over_tcp("zbv")),
    "narrow": shape(width=128, heads=4, length=64),
    "odd": shape(width=200, heads=5, length=100),
    "long": shape(width=192, heads=3, length=512, layers=4),
    "wide": shape(width=768, heads=12, length=96, layers=4),
    "overhead": Case(
        pipelining("1f1b --microbatches 32") + over_tcp("1f1b --microbatches 32"), "gpt2-overhead", {}, 32, 16, 100
    ),
    "smollm2": beside_transformers("smollm2-shape", 1024),
    "lora": Case(
        [
            Entry("transformers", "--threads 2 --lora-rank 16", baseline=True),
            *ours("--ranks 1 --threads 2 --lora-rank 16", "--ranks 1 --threads 2"),
        ],
        "smollm2-shape",
        batch_size=4,
        seq_len=1024,
        steps=1,
        untimed=1,
    ),
    "nf4": Case(
        first_is_baseline("--lora-rank 16", "--lora-rank 16 --quantize nf4"), "smollm2-shape", {}, 2, 512, 2, untimed=1
    ),
    "4096": beside_transformers("llama-bench", 4096),
    "experts": beside_transformers("moe-bench", 1024),
    "deltanet": beside_transformers("deltanet-bench", 1024),
    "ragged": Case(
        [
            Entry("girandole", "--schedule zbv --microbatches 8", baseline=True, data="even.jsonl"),
            Entry("girandole", "--schedule zbv", data="ragged.jsonl"),
            Entry("girandole", "--schedule zbv --microbatches 8", data="ragged.jsonl"),
        ],
        "llama-bench",
        batch_size=64,
        seq_len=1024,
        steps=3,
        untimed=1,
    ),
    "slices": Case(first_is_baseline("--max-slice none", ""), "llama-bench", {}, 1, 8192, steps=1, untimed=1),
    "one-long": Case(
        [Entry("girandole", flags, bool(flags), "one-long.jsonl") for flags in ["--max-slice none", ""]],
        "llama-bench",
        batch_size=32,
        seq_len=8192,
        steps=1,
        untimed=1,
    ),
    "length": Case(
        first_is_baseline("--microbatches 1", "--microbatches 1 --batch-size 1 --seq-len 4096"),
        "llama-bench",
        seq_len=256,
        steps=1,
        untimed=1,
    ),
    "logits": Case(
        first_is_baseline("--ranks 1 --seq-len 16", "--ranks 1"),
        "gpt2-overhead",
        {"vocab_size": 50_000, "n_positions": 4096},
        batch_size=1,
        seq_len=4096,
        steps=1,
        untimed=1,
    ),
    "bf16": Case(
        first_is_baseline("--schedule zbv", "--schedule zbv --dtype bf16"), "llama-bench", {}, 4, 2048, 2, untimed=1
    ),
    "scaling": Case(
        first_is_baseline("--ranks 1 --threads 1", "--ranks 1 --threads 2", "--schedule zbv") + over_tcp("zbv")
    ),
    "partition": Case(
        over_tcp("1f1b --partition uniform", baseline=True)
        + over_tcp(*(f"1f1b --partition {partition}" for partition in ["6,4", "7,3", "8,2", "auto"])),
        changes={"vocab_size": 8192},
    ),
}


def measure(programs: Path, case: Case, entry: Entry, folder: Path) -> tuple[float, float]:
    """Tokens per second, and the sum of the processes' peak memory in MiB."""
    flags = f"--batch-size {case.batch_size} --seq-len {case.seq_len} {entry.flags}".split()
    if entry.side == "girandole":
        flags += ["--data", str(folder / entry.data), "--steps", str(case.untimed + case.steps)]
        return run_ours(programs, folder, flags, case.untimed)
    flags += ["--steps", str(case.steps)]
    if entry.side == "pipelining":
        figures = run_script("torch_pipeline.py", [str(folder / "config.json"), *flags])
        return figures["tokens_per_second"], figures["peak_mib_all_ranks"]
    figures = run_script("torch_finetune.py", [str(folder), *flags])
    return figures["tokens_per_second"], figures["peak_mib"]


def compare(programs: Path, name: str, runs: int) -> None:
    case = CASES[name]
    results: dict[Entry, list[tuple[float, float]]] = {entry: [] for entry in case.entries}
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder), case.config, case.changes, 8 * case.batch_size * case.seq_len)
        make_ragged.write(Path(folder))
        for _ in range(runs):
            for entry in case.entries:
                results[entry].append(measure(programs, case, entry, Path(folder)))
    medians = {
        entry: [statistics.median(column) for column in zip(*found, strict=True)] for entry, found in results.items()
    }
    base_rate, base_peak = max(median for entry, median in medians.items() if entry.baseline)
    print(f"\n{name}: {case.config} {case.changes or ''} batch {case.batch_size} x {case.seq_len}, {runs} runs")
    print(f"{'tokens/s':>9}{'least':>9}{'most':>9}{'ratio':>7}{'MiB':>7}{'ratio':>7}")
    for entry, (rate, peak) in medians.items():
        rates = [rate for rate, _ in results[entry]]
        speed = f"{rate:9.0f}{min(rates):9.0f}{max(rates):9.0f}{rate / base_rate:7.2f}"
        data = "" if entry.data == "data.txt" else f" on {entry.data}"
        print(f"{speed}{peak:7.0f}{peak / base_peak:7.2f}  {entry.side} {entry.flags}{data}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=5, help="of each entry, in alternation (default: 5)")
    parser.add_argument("--programs", type=Path, help="a folder with the built examples, in place of building them")
    args = parser.parse_args()
    if args.runs < 1 or not set(args.cases) <= set(CASES):
        parser.error(f"give at least one run, and cases from {', '.join(sorted(CASES))}")
    programs = args.programs or build(["pipeline_gpt"])
    for name in args.cases or CASES:
        compare(programs, name, args.runs)


if __name__ == "__main__":
    main()
