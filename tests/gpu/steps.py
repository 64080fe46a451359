"""Whole training steps in bf16: `steps.py MODEL girandole|eager|compiled [FLAG...]`."""

import argparse
import json
import math
import random
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from host import ROOT, SCRIPTS, is_rehearsal, output_of, record

UNTIMED_STEPS = 2
STEPS = UNTIMED_STEPS + (1 if is_rehearsal() else 4)
LENGTH = 16 if is_rehearsal() else 4096
# The config, the rows of a step for each rank, and the flags that both sides take.
MODELS = {"llama-1b": ("llama-1b", 8, []), "llama-8b-lora": ("llama-8b", 4, ["--lora-rank", "16"])}
SMALL = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def run_ours(folder: Path, flags: list[str], work: str) -> None:
    """Also records the forecast of the fullest rank's memory, and the real peak."""
    data, metrics = folder / "data.txt", folder / "metrics"
    # All rows are the same, so that the loss must fall.
    data.write_bytes(256 * bytes(random.Random(0).choices(range(32, 127), k=LENGTH)))
    flags = ["--model", str(folder), "--device", "cuda", "--dtype", "bf16", *flags]
    plan = json.loads(output_of("girandole", ["plan", "--format", "json", *flags]))
    flags += ["--data", str(data), "--metrics", str(metrics), "--steps", str(STEPS), "--lr", "1e-4", "--clip", "0"]
    print(printed := output_of("pipeline_gpt", [*flags, "--sample", "0", "--no-save"]))
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    peaks = re.findall(r"(\d+) \((\d+)\)", printed.split("GPU memory")[1])
    mib, pooled_mib = max((int(used), int(pooled)) for used, pooled in peaks)
    rate = statistics.median(step["tokens"] / step["seconds"] for step in steps[UNTIMED_STEPS:])
    memory = {"mib": mib, "pooled_mib": pooled_mib, "forecast_mib": max(plan["peak_bytes"]) >> 20}
    losses = [step["loss"] for step in steps]
    record(work=work, side="girandole", tokens_per_second=rate, **memory, losses=losses)
    if not all(isinstance(loss, float) and math.isfinite(loss) for loss in losses) or losses[-1] >= losses[0]:
        sys.exit(f"the loss did not fall: {losses}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("side", choices=["girandole", "eager", "compiled"])
    parser.add_argument("--ranks", type=int, default=1)
    args, own_flags = parser.parse_known_args()
    name, rows, flags = MODELS[args.model]
    flags = [*flags, "--ranks", str(args.ranks), "--batch-size", str(rows * args.ranks), "--seq-len", str(LENGTH)]
    work = f"{args.model}, {rows * args.ranks} x {LENGTH} on {args.ranks}"
    config = json.loads((ROOT / "benches" / "configs" / name / "config.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | (SMALL if is_rehearsal() else {})))
        if args.side == "girandole":
            return run_ours(Path(folder), flags + own_flags, work)
        flags += ["--steps", str(STEPS), "--work", work, *["--compile"] * (args.side == "compiled")]
        if is_rehearsal():
            # Tracing is enough. Compiling for the CPU would take minutes.
            flags += ["--device", "cpu", "--backend", "aot_eager", "--microbatch-rows", "1", "2"]
        sys.exit(subprocess.call([sys.executable, SCRIPTS / "torch_llama.py", folder, *flags]))


if __name__ == "__main__":
    main()
