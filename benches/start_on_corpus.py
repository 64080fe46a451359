#!/usr/bin/env python3
"""The time and memory that a short run takes on a large corpus: at its first start, and from the token cache.

    python benches/start_on_corpus.py --megabytes 1000 --kinds txt jsonl bin
    python benches/start_on_corpus.py --megabytes 30 --tokenizer FOLDER

The corpus is random words. Tokens are bytes unless a folder with a tokenizer is given. The model is tiny, and the first
line of each kind is a run on 100 kB, so what the others take beyond that is for the data.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import running

WORDS = (running.HERE.parent / "LICENSE-APACHE").read_text().split()


def write_corpus(path: Path, size: int) -> None:
    """One megabyte, again and again. A `.bin` file has a token for each byte of the text."""
    draw = random.Random(0)
    lines = [" ".join(draw.choices(WORDS, k=draw.randint(5, 60))) for _ in range(5000)]
    text = "".join((json.dumps({"text": line}) if path.suffix == ".jsonl" else line) + "\n" for line in lines)
    piece = text[: text.rindex("\n", 0, min(size, 10**6)) + 1].encode("utf-16-le" if path.suffix == ".bin" else "ascii")
    with path.open("wb") as file:
        while file.tell() < size:
            file.write(piece)
        os.fsync(file.fileno())


def measure(command: list[str], cache: Path) -> str:
    start = time.perf_counter()
    done = subprocess.run(command, env=os.environ | {"GIRANDOLE_CACHE": str(cache)}, capture_output=True, check=True)
    seconds = time.perf_counter() - start
    peak = next(line.split()[1] for line in done.stdout.decode().splitlines() if line.startswith("memory"))
    return f"{seconds:7.2f} s {peak:>5} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--kinds", nargs="+", choices=["txt", "jsonl", "bin"], default=["txt", "jsonl"])
    parser.add_argument("--tokenizer", type=Path, help="a model's folder, whose tokenizer and vocabulary are used")
    parser.add_argument("--program", type=Path, help="a build of pipeline_gpt; by default one is made for release")
    args = parser.parse_args()
    program = args.program or running.build(["pipeline_gpt"]) / "pipeline_gpt"

    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            config = {
                "model_type": "gpt2",
                "vocab_size": 256,
                "n_positions": 256,
                "n_embd": 8,
                "n_layer": 1,
                "n_head": 1,
            }
            if args.tokenizer:
                config["vocab_size"] = json.loads((args.tokenizer / "config.json").read_text())["vocab_size"]
                for path in args.tokenizer.glob("tokenizer*.json"):
                    shutil.copyfile(path, folder / path.name)
            (folder / "config.json").write_text(json.dumps(config))
            # Beside the config, a .bin file would be taken for weights.
            (folder / "data").mkdir()
            small, large = folder / f"data/small.{kind}", folder / f"data/large.{kind}"
            write_corpus(small, 10**5)
            write_corpus(large, args.megabytes * 10**6)
            command = [str(program), "--model", name, "--batch-size", "2", "--steps", "1", "--sample", "0"]
            command += ["--seq-len", "256", "--no-save", "--data"]
            runs = {
                "100 kB": [str(small)],
                "first start": [str(large)],
                "second start": [str(large)],
                "another --seq-len": [str(large), "--seq-len", "128"],
                "32,000 rows": [str(large), "--batch-size", "64", "--steps", "500"],
            }
            for title, flags in runs.items():
                if not (args.tokenizer and "--steps" in flags):
                    print(f"{kind:6}{title:18}", measure(command + flags, folder / "cache"), flush=True)


if __name__ == "__main__":
    main()
