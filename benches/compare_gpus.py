"""`compare.py --device cuda`: kernels and whole steps in bf16, beside PyTorch, eager and compiled."""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from running import output_of, run_ours, run_script, write_inputs

CASES = ["kernels", "steps"]
UNTIMED_STEPS = 2
TIMED_STEPS = 5
# Dense bf16 TFLOP/s with f32 sums, by a part of the card's name. Other cards' MFU is relative to a large product.
PEAKS = {"H100 80GB HBM3": 989, "H200": 989, "H100 PCIe": 756, "A100": 312}
# The least MiB that hold both sides, the config, and the length of a row.
MODELS = [(39_000, "llama-1b", 4096), (7_000, "smollm2-shape", 2048), (0, "llama-bench", 2048)]


def compare_kernels(programs: Path, runs: int) -> None:
    sides: dict[str, Callable[[], dict[str, float]]] = {
        "girandole": lambda: dict(json.loads(output_of([str(programs / "time_kernels"), "cuda"]))),
        "pytorch": partial(run_script, "torch_kernels.py", ["cuda"]),
    }
    found: dict[str, list[float]] = {}
    for _ in range(runs):
        for run in sides.values():
            for name, milliseconds in run().items():
                found.setdefault(name, []).append(milliseconds)
    print(f"\nkernels, forward and backward on 4,096 tokens: medians of {runs} runs, in ms")
    print(f"{'':22}{'girandole':>10}{'eager':>10}{'compiled':>10}")
    for name in (name for name in found if "/" not in name):
        figures = (statistics.median(found[name + side]) for side in ["", "/eager", "/compiled"])
        print(f"{name:22}" + "".join(f"{figure:10.3f}" for figure in figures), flush=True)


def flops_per_token(config: dict[str, int], length: int) -> int:
    """Of the products of a Llama, forward and backward, with attention's causal half and nothing computed twice."""
    width, blocks = config["hidden_size"], config["num_hidden_layers"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    weights = width * (blocks * (2 * width + 2 * keys + 3 * config["intermediate_size"]) + config["vocab_size"])
    return 6 * weights + 6 * blocks * width * length


def with_peak_memory(run: Callable[[], float]) -> tuple[float, int]:
    """What `run` returns, and the most MiB that nvidia-smi showed on any GPU meanwhile."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=200"]
    with tempfile.TemporaryFile("w+") as samples, subprocess.Popen(query, stdout=samples) as watcher:
        try:
            rate = run()
        finally:
            watcher.terminate()
        watcher.wait()
        samples.seek(0)
        return rate, max((int(line) for line in samples if line.strip().isdigit()), default=0)


def compare_steps(programs: Path, ranks: int, card: dict[str, float], peak: float, runs: int) -> None:
    config, length = next((config, length) for least, config, length in MODELS if card["mib"] >= least)
    rows = 4 * ranks
    sizes = f"--ranks {ranks} --batch-size {rows} --seq-len {length} --steps {UNTIMED_STEPS + TIMED_STEPS}".split()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, config, {}, 8 * rows * length)
        flops = flops_per_token(json.loads((folder / "config.json").read_text()), length)
        flags = [*sizes, "--data", str(folder / "data.txt"), "--device", "cuda", "--dtype", "bf16"]
        flags += ["--schedule", "zbv", "--partition", "auto"] if ranks > 1 else []
        sides: dict[str, Callable[[], float]] = {
            "girandole": lambda: run_ours(programs, folder, flags, UNTIMED_STEPS)[0],
            "eager": lambda: run_script("torch_llama.py", [name, *sizes])["tokens_per_second"],
            "compiled": lambda: run_script("torch_llama.py", [name, *sizes, "--compile"])["tokens_per_second"],
        }
        found: dict[str, list[tuple[float, int]]] = {side: [] for side in sides}
        for _ in range(runs):
            for side, run in sides.items():
                found[side].append(with_peak_memory(run))
    print(f"\nsteps: {config}, {rows} x {length} tokens on {ranks} GPU{'s' * (ranks > 1)}, {runs} runs")
    print(f"{'':12}{'tokens/s':>9}{'least':>9}{'most':>9}{'MFU':>8}{'MiB':>8}")
    for side, figures in found.items():
        rates, peaks = zip(*figures, strict=True)
        rate = statistics.median(rates)
        speed = f"{rate:9.0f}{min(rates):9.0f}{max(rates):9.0f}{rate * flops / (ranks * peak * 1e12):8.1%}"
        print(f"{side:12}{speed}{statistics.median(peaks):8.0f}", flush=True)


def compare(programs: Path, cases: list[str], runs: int) -> None:
    card = run_script("torch_kernels.py", ["cuda", "--describe"])
    listed = next((peak for part, peak in PEAKS.items() if part in str(card["name"])), None)
    peak = listed or card["product_tflops"]
    source = "its specification" if listed else "a large product"
    print(f"{card['count']} x {card['name']}, PyTorch {card['torch']}. MFU is of {peak:.0f} TFLOP/s, from {source}.")
    if "kernels" in cases:
        compare_kernels(programs, runs)
    if "steps" in cases:
        # Four is the most that every model here has the layers for.
        for ranks in sorted({1, min(int(card["count"]), 4)}):
            compare_steps(programs, ranks, card, peak, runs)
