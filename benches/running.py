"""Builds and runs the programs that the comparisons time."""

import json
import random
import re
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def build(examples: list[str]) -> Path:
    """Builds the command and examples for release, and returns the examples' folder."""
    cargo = ["cargo", "build", "--release", "--bins", "--message-format", "json"]
    cargo += [f"--example={example}" for example in examples]
    messages = output_of([*cargo, "--manifest-path", str(HERE.parent / "Cargo.toml")]).splitlines()
    folders = (Path(path).parent for message in messages if (path := json.loads(message).get("executable")))
    return next(folder for folder in folders if folder.name == "examples")


def run_script(name: str, arguments: list[str]) -> dict[str, float]:
    """The figures that one of PyTorch's scripts prints on its last line."""
    return dict(json.loads(output_of([sys.executable, str(HERE / name), *arguments]).splitlines()[-1]))


def run_ours(programs: Path, folder: Path, flags: list[str], untimed: int) -> tuple[float, int]:
    """Trains the model in `folder`. Returns the median step's tokens per second, and the processes' peaks in MiB."""
    metrics = folder / "metrics"
    metrics.unlink(missing_ok=True)
    settings = ["--model", str(folder), "--metrics", str(metrics), "--lr", "1e-4", "--clip", "0", "--sample", "0"]
    program = str(programs / "pipeline_gpt")
    # A build to compare with may be of a release that lacks the flag.
    settings += re.findall("--no-save", output_of([program, "--help"]))[:1]
    memory = re.search(r"memory(.*)MiB", output_of([program, *settings, *flags]))
    steps = [json.loads(line) for line in metrics.read_text().splitlines()][untimed:]
    rate = statistics.median(step["tokens"] / step["seconds"] for step in steps)
    return rate, sum(int(peak) for peak in memory[1].split("+")) if memory else 0


def write_inputs(folder: Path, config: str, changes: dict[str, int], tokens: int) -> None:
    """Writes `config.json`, and `data.txt` with at least this many tokens."""
    settings = json.loads((HERE / "configs" / config / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "data.txt").write_bytes(bytes(random.Random(0).choices(range(32, 127), k=tokens + 1)))
