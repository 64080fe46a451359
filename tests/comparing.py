"""Runs our programs, and compares their results with transformers'. PIPELINE_GPT and GIRANDOLE may name other builds."""

import inspect
import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).resolve().parent.parent
REFERENCE = ROOT / "tests" / "reference"
PROGRAM = os.environ.get("PIPELINE_GPT", ROOT / "target" / "debug" / "examples" / "pipeline_gpt")
GIRANDOLE = os.environ.get("GIRANDOLE", ROOT / "target" / "debug" / "girandole")


def mean_loss(model, rows):
    """transformers' loss over all the rows' scored tokens."""
    total, scored = 0.0, 0
    for row in rows:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor(row.get("labels", row["input_ids"])[1:])
        total = total + torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], labels, reduction="sum")
        scored += int((labels != -100).sum())
    return total / scored


def loss_in_transformers_4(folder, rows):
    """`mean_loss` in a process that has that release first on its path."""
    script = (
        "import json, sys, torch, transformers as t; assert t.__version__ < '5'\n"
        + inspect.getsource(mean_loss)
        + "print(mean_loss(t.AutoModelForCausalLM.from_pretrained(sys.argv[1]), json.load(sys.stdin)).item())"
    )
    variables = os.environ | {"PYTHONPATH": os.environ["TRANSFORMERS_4"]}
    return float(
        subprocess.check_output([sys.executable, "-c", script, folder], input=json.dumps(rows).encode(), env=variables)
    )


def load(model):
    loaded, report = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return loaded.eval()


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def train(self, model, data, flags):
        metrics = self.folder / "metrics"
        files = ["--model", model, "--data", data, "--metrics", metrics]
        settings = f"--no-save --no-shuffle --dropout 0 --sample 0 --no-append-eos --export-dtype f32 {flags}".split()
        if "--lr" not in settings:
            settings += ["--warmup-steps", "0"]
        if "--export" in settings:
            shutil.rmtree(self.folder / settings[settings.index("--export") + 1], ignore_errors=True)
        done = subprocess.run([PROGRAM, *files, *settings], cwd=self.folder, capture_output=True, check=False)
        self.assertEqual(done.returncode, 0, done.stderr.decode())
        return [json.loads(line) for line in metrics.read_text().splitlines()]

    def assert_near(self, found, expected, tolerance):
        self.assertLessEqual(abs(found - expected), tolerance * abs(expected), (found, expected))

    def assert_step_agrees(self, step, model, rows):
        loss = mean_loss(model, rows)
        loss.backward()
        self.assert_near(step["loss"], loss.item(), 1e-4)
        squares = sum(p.grad.double().square().sum() for p in model.parameters() if p.requires_grad)
        self.assert_near(step["grad_norm"], squares**0.5, 1e-3)

    def generate(self, model, prompt, flags):
        command = [GIRANDOLE, "generate", "--model", model, "--prompt", prompt, *flags.split()]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, check=False)
        self.assertEqual(done.returncode, 0, done.stderr.decode())
        return done.stdout.decode()

    def assert_greedy_agrees(self, found, model, tokenizer, tokens, count):
        tokens = torch.tensor([tokens])
        settings = {"do_sample": False, "max_new_tokens": count, "attention_mask": torch.ones_like(tokens)}
        new = model.generate(input_ids=tokens, **settings)[0, tokens.shape[1] :]
        self.assertEqual(found, tokenizer.decode(new, skip_special_tokens=True) + "\n")
