#!/usr/bin/env python3
"""A base in 4 bits beside bitsandbytes and PEFT.

pip install bitsandbytes peft torch transformers
cargo build --bins
python tests/nf4.py
"""

import json
import subprocess
import tempfile
import unittest
from pathlib import Path

import bitsandbytes
import torch
from comparing import GIRANDOLE, REFERENCE, mean_loss
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

DATA = REFERENCE / "llama-nf4" / "data.jsonl"


def girandole(*arguments):
    done = subprocess.run([GIRANDOLE, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def in_4_bits(model, dtype=torch.float32, **settings):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    return AutoModelForCausalLM.from_pretrained(model, quantization_config=config, dtype=dtype, device_map="cpu")


def decoded(model):
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, bitsandbytes.nn.Linear4bit)}
    decode = bitsandbytes.functional.dequantize_4bit
    return {f"{name}.weight": decode(own.weight.data, own.weight.quant_state).float() for name, own in layers.items()}


class Nf4(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def our_weights(self, model, *flags):
        """Those of a merge with an adapter that has no effect."""
        out = Path(tempfile.mkdtemp(dir=self.folder))
        train = [
            "train",
            "--model",
            model,
            "--data",
            DATA,
            "--lora-rank",
            2,
            "--steps",
            1,
            "--lr",
            1e-30,
            "--sample",
            0,
        ]
        girandole(*train, "--no-save", "--merge", "--export", out, "--export-dtype", "f32", *flags)
        return {name: tensor for file in out.glob("*.safetensors") for name, tensor in load_file(file).items()}

    def test_decoding_is_bitsandbytes_to_the_bit(self):
        nested = {"bnb_4bit_use_double_quant": True}
        for number, (case, dtype, settings) in enumerate(
            [
                ("llama-long", torch.float32, nested),
                ("llama-tiny", torch.bfloat16, nested | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}),
                ("qwen2-tiny", torch.float16, {}),
                ("qwen3-tiny", torch.bfloat16, {"bnb_4bit_quant_storage": torch.bfloat16}),
                ("gpt2-tiny", torch.float32, nested),
            ]
        ):
            with self.subTest(case):
                theirs, folder = in_4_bits(REFERENCE / case, dtype, **settings), self.folder / str(number)
                theirs.save_pretrained(folder)
                ours, expected = self.our_weights(folder), decoded(theirs)
                self.assertGreater(len(expected), 10)
                for name, weight in expected.items():
                    own = ours[name].T if case == "gpt2-tiny" else ours[name]
                    # The adapter's trace shows only where a weight is zero.
                    self.assertTrue(torch.equal(torch.where(own.abs() < 1e-20, 0, own), weight), name)

    def test_quantising_on_loading_is_nearly_bitsandbytes(self):
        for case in ["llama-long", "gpt2-tiny"]:
            ours = self.our_weights(REFERENCE / case, "--quantize", "nf4")
            for name, weight in decoded(in_4_bits(REFERENCE / case, bnb_4bit_use_double_quant=True)).items():
                own = ours[name].T if case == "gpt2-tiny" else ours[name]
                self.assertLess((own - weight).norm() / weight.norm(), 5e-3, name)

    def test_peft_finds_our_loss_on_bitsandbytes_base(self):
        base, run = REFERENCE / "llama-nf4", self.folder / "run"
        girandole("train", "--model", base, "--data", DATA, "--lora-rank", 4, "--lr", 1e-2, "--output", run)
        before, after = (
            json.loads(girandole("eval", *weights, "--data", DATA, "--format", "json"))["loss"]
            for weights in [("--model", base), ("--checkpoint", run)]
        )
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, device_map="cpu"), run / "model")
        # In evaluation mode, bitsandbytes may compute in bf16 on a CPU. The model has no dropout.
        theirs = mean_loss(model.train(), map(json.loads, DATA.read_text().splitlines())).item()
        self.assertLess(after, before - 0.05)
        self.assertAlmostEqual(after, theirs, delta=1e-4 * theirs)


if __name__ == "__main__":
    unittest.main()
