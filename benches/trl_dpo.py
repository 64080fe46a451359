#!/usr/bin/env python3
"""Times one epoch of DPO beside TRL's DPOTrainer, in alternation, with the reference's pass and without the start.

    pip install torch transformers trl
    python benches/trl_dpo.py

Both train `llama-bench` with the same random weights on 32 pairs, with prompts of 768 tokens and answers of 128, on 2 cores.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from running import build

PAIRS, BATCH_SIZE, PROMPT, ANSWER = 32, 8, 768, 128


def write_inputs(folder: Path) -> None:
    import tokenizers
    import transformers

    config = transformers.AutoConfig.from_pretrained(Path(__file__).parent / "configs" / "llama-bench", eos_token_id=0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = ["</s>", *(f"w{number}" for number in range(1, config.vocab_size))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "w1"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", pad_token="</s>"
    ).save_pretrained(folder)
    lengths, draw = {"prompt": PROMPT, "chosen": ANSWER - 1, "rejected": ANSWER - 1}, random.Random(0)
    rows = [
        {key: " ".join(["", *draw.choices(words[1:], k=count)]) for key, count in lengths.items()} for _ in range(PAIRS)
    ]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def train_with_trl(folder: Path, batch_size: int) -> None:
    """At its fastest: in f32, and with no gradient checkpointing. Prints the seconds."""
    import datasets  # type: ignore[import-not-found]
    import torch
    import trl

    torch.set_num_threads(2)
    settings: dict[str, Any] = {
        "bf16": False,
        "use_cpu": True,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
    }
    settings |= {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": BATCH_SIZE // batch_size}
    config = trl.DPOConfig(str(folder / "out"), num_train_epochs=1, disable_tqdm=True, **settings)
    rows = [json.loads(line) for line in (folder / "pairs.jsonl").read_text().splitlines()]
    trainer = trl.DPOTrainer(str(folder), args=config, train_dataset=datasets.Dataset.from_list(rows))
    start = time.perf_counter()
    trainer.train()
    print(time.perf_counter() - start)


def seconds(side: str, folder: Path, programs: Path) -> float:
    """Ours are of the whole process."""
    if side != "girandole":
        command = [sys.executable, __file__, "--trl", str(folder), side.split()[-1]]
        return float(subprocess.check_output(command, stderr=subprocess.DEVNULL).split()[-1])
    flags = f"--model . --data pairs.jsonl --batch-size {BATCH_SIZE} --sample 0 --no-save".split()
    start = time.perf_counter()
    subprocess.run([programs.resolve() / "pipeline_gpt", *flags], cwd=folder, capture_output=True, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=3, help="of each side (default: 3)")
    parser.add_argument("--programs", type=Path, help="a folder with the built examples, in place of building them")
    parser.add_argument("--trl", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trl:
        train_with_trl(Path(args.trl[0]), int(args.trl[1]))
        return
    programs = args.programs or build(["pipeline_gpt"])
    times: dict[str, list[float]] = {
        side: [] for side in ["TRL in microbatches of 1", "TRL in microbatches of 8", "girandole"]
    }
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder))
        for _ in range(args.runs):
            for side, found in times.items():
                found.append(seconds(side, Path(folder), programs))
    best = min(statistics.median(found) for side, found in times.items() if side != "girandole")
    for side, found in times.items():
        median = statistics.median(found)
        print(f"{median:7.1f} s ({min(found):.1f} to {max(found):.1f}){best / median:6.2f}  {side}")


if __name__ == "__main__":
    main()
