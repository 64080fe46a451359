#!/usr/bin/env python3
"""Experts, Gemma 3, gpt-oss and Qwen3.5 beside transformers and PEFT. It needs what tests/hub.py does, but not the hub."""

import json
import shutil
import unittest

import torch
import transformers
from comparing import REFERENCE, Case, loss_in_transformers_4, mean_loss
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

KNOWN_TO_4 = ["qwen3-moe-tiny", "mixtral-tiny", "gemma3-tiny"]
# transformers 4 takes no notice of `swiglu_limit`.
CASES = [*KNOWN_TO_4, "gpt-oss-tiny", "qwen3.5-tiny", "qwen3.5-moe-tiny", "gpt-oss-mxfp4"]
FLAGS = "--batch-size 7 --lr 0.01"
transformers.logging.disable_progress_bar()


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def load(folder):
    """As the class that its config names."""
    config, settings = config_of(folder), {"attn_implementation": "eager", "experts_implementation": "eager"}
    if "quantization_config" in config:
        settings["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    kind = getattr(transformers, config["architectures"][0])
    loaded, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **settings)
    assert not any(report.values()), report
    return loaded.float().eval()


class Families(Case):
    def steps(self, model, case, flags):
        """With no balance loss, which is not part of `mean_loss`."""
        flags += " --balance-loss 0" * ("router_aux_loss_coef" in config_of(REFERENCE / case))
        return self.train(model, REFERENCE / case / "data.jsonl", f"{FLAGS} {flags}")

    def rows(self, case, step):
        lines = (REFERENCE / case / "data.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines[7 * step : 7 * step + 7]]

    def assert_agrees(self, step, model, rows):
        for name, parameter in model.named_parameters():
            parameter.requires_grad &= not any(part in name for part in ["vision", "visual", "multi_modal"])
        self.assert_step_agrees(step, model, rows)

    def test_transformers_computes_our_loss_from_an_export_that_has_the_sources_tensors(self):
        for case in CASES:
            with self.subTest(case):
                source, out, rows = REFERENCE / case, self.folder / "out", self.rows(case, 2)
                step = self.steps(source, case, "--steps 3")[2]
                self.steps(source, case, "--steps 2 --ranks 3 --export out")
                self.assert_agrees(step, load(out), rows)
                self.assert_near(self.steps(out, case, "--steps 3 --lr 0")[2]["loss"], step["loss"], 1e-5)
                if case in KNOWN_TO_4:
                    self.assert_near(step["loss"], loss_in_transformers_4(out, rows), 1e-4)
                before = load_file(source / "model.safetensors")
                after = {name: own for path in out.glob("*.safetensors") for name, own in load_file(path).items()}
                if case != "gpt-oss-mxfp4":
                    self.assertEqual(before.keys(), after.keys())
                    unchanged = {name for name in before if torch.equal(before[name], after[name])}
                    others = {name for name in before if any(part in name for part in ["vis", "multi_modal"])}
                    self.assertEqual(unchanged, others)

    def test_peft_computes_our_loss_from_an_adapter_merged_or_not(self):
        for case in CASES:
            with self.subTest(case):
                source, rows, flags = REFERENCE / case, self.rows(case, 2), "--lora-rank 4 --lora-alpha 10"
                step = self.steps(source, case, f"{flags} --steps 3")[2]
                self.assertGreater(abs(step["loss"] - mean_loss(load(source), rows).item()), 1e-3)
                self.steps(source, case, f"{flags} --steps 2 --export out")
                adapted = PeftModel.from_pretrained(load(source), self.folder / "out", is_trainable=True)
                self.assert_agrees(step, adapted.eval(), rows)
                self.assert_near(
                    self.steps(source, case, "--adapter out --steps 3 --lr 0")[2]["loss"], step["loss"], 1e-5
                )
                self.steps(source, case, f"{flags} --steps 2 --export merged --merge")
                self.assert_near(step["loss"], mean_loss(load(self.folder / "merged"), rows).item(), 1e-4)

    def test_adapters_that_peft_wrote_give_its_loss_and_gradient(self):
        experts = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        for case, settings in [
            ("mixtral-tiny", {"target_modules": ["k_proj"], **experts}),
            ("gpt-oss-tiny", {"target_modules": ["o_proj"], **experts}),
            ("qwen3-moe-tiny", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
            ("qwen3.5-moe-tiny", {"target_modules": ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj"], **experts}),
            ("qwen3.5-tiny", {"target_modules": ["in_proj_z", "q_proj", "down_proj"]}),
            ("gemma3-tiny", {"target_modules": r".*language_model.*\.(q|down)_proj"}),
        ]:
            with self.subTest(case):
                torch.manual_seed(0)
                config = LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=5, init_lora_weights=False, **settings)
                adapted = get_peft_model(load(REFERENCE / case), config).eval()
                adapted.save_pretrained(self.folder / case)
                step = self.steps(REFERENCE / case, case, f"--steps 1 --adapter {case}")[0]
                self.assert_agrees(step, adapted, self.rows(case, 0))

    def test_a_merge_over_4_bit_experts_has_the_weights_that_training_saw(self):
        for case in ["qwen3-moe-tiny", "gpt-oss-tiny", "qwen3.5-moe-tiny"]:
            with self.subTest(case):
                flags, rows = "--lora-rank 4 --quantize nf4", self.rows(case, 1)
                step = self.steps(REFERENCE / case, case, f"{flags} --steps 2")[1]
                self.steps(REFERENCE / case, case, f"{flags} --steps 1 --export merged --merge")
                self.assert_near(step["loss"], mean_loss(load(self.folder / "merged"), rows).item(), 1e-4)
                self.assert_near(step["loss"], mean_loss(load(REFERENCE / case), rows).item(), 0.05)

    def test_greedy_output_equals_transformers_from_new_weights_of_other_sizes(self):
        for case in CASES[:-1]:
            with self.subTest(case):
                config = config_of(REFERENCE / case)
                config = config.get("text_config", config) | {
                    "vocab_size": 256,
                    "hidden_size": 40,
                    "eos_token_id": None,
                }
                config |= {"initializer_range": 0.3, "tie_word_embeddings": False, "num_experts_per_tok": 3}
                (self.folder / "config.json").write_text(json.dumps(config))
                shutil.rmtree(out := self.folder / "out", ignore_errors=True)
                step = self.steps(self.folder, case, "--steps 2")[1]
                self.steps(self.folder, case, "--steps 1 --export out")
                self.assert_agrees(step, load(out), self.rows(case, 1))
                tokenizer, prompt = transformers.PreTrainedTokenizerFast.from_pretrained(out), "The wheel began to"
                (out / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
                found = self.generate(out, prompt, "--tokens 70 --ranks 2")
                self.assert_greedy_agrees(found, load(out), tokenizer, tokenizer(prompt)["input_ids"], 70)


if __name__ == "__main__":
    unittest.main()
