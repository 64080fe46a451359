#!/usr/bin/env python3
"""The tests that need the Hugging Face hub and transformers.

pip install peft tensorboard torch transformers
pip install --no-deps --target OLD --requirement .ci/transformers-4.txt
cargo build --bins --example pipeline_gpt
TRANSFORMERS_4=OLD python tests/hub.py
"""

import itertools
import json
import shutil
import unittest

import torch
from comparing import REFERENCE, Case, load, loss_in_transformers_4, mean_loss
from peft import LoraConfig, PeftModel, get_peft_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3"]
TEXTS = ["The wheel began to turn, and then it left the post.", "Plums on a tray.", "Naïve 火 🙂\nand a second line"]


class Hub(Case):
    def texts(self, tokenizer):
        (self.folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
        return self.folder / "texts.jsonl", [{"input_ids": tokenizer(text)["input_ids"]} for text in TEXTS]

    def test_distilgpt2_matches_its_reference_case(self):
        expected = json.loads((REFERENCE / "distilgpt2" / "expected.json").read_text())
        flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in expected["settings"].items())
        found = self.train("distilbert/distilgpt2", REFERENCE / "distilgpt2" / "data.jsonl", flags)
        for step, wanted in zip(found, expected["steps"], strict=True):
            self.assertEqual(step["scored_tokens"], wanted["scored_tokens"])
            self.assert_near(step["loss"], wanted["loss"], 1e-4)
            self.assert_near(step["grad_norm"], wanted["grad_norm"], 1e-3)

    def test_smollm2_fine_tunes_agrees_with_transformers_and_exports(self):
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        data, rows = self.texts(AutoTokenizer.from_pretrained(name))
        steps = self.train(name, data, "--batch-size 3 --steps 3 --schedule zbv")
        self.assert_step_agrees(steps[0], load(name), rows)
        self.assertLess(steps[2]["loss"], steps[0]["loss"] - 0.5)

        self.train(name, data, "--batch-size 3 --steps 2 --export out")
        _, rows = self.texts(AutoTokenizer.from_pretrained(self.folder / "out"))
        self.assert_step_agrees(steps[2], load(self.folder / "out"), rows)

    def test_transformers_computes_our_loss_from_an_export_of_each_family(self):
        for case, ranks in [("gpt2-tiny", 1), *((f"{family}-tiny", 3) for family in FAMILIES)]:
            data = REFERENCE / case / "data.jsonl"
            rows = [json.loads(line) for line in data.read_text().splitlines()]
            steps = self.train(REFERENCE / case, data, "--batch-size 7 --lr 0.01 --steps 4")
            self.train(REFERENCE / case, data, f"--batch-size 7 --lr 0.01 --steps 3 --ranks {ranks} --export out")
            self.assert_step_agrees(steps[3], load(self.folder / "out"), rows[21:28])

    def test_gpt2_with_the_exact_gelu_agrees_with_transformers(self):
        model = load(REFERENCE / "gpt2-tiny")
        model.config.activation_function = "gelu"
        model.save_pretrained(self.folder / "exact")
        data = REFERENCE / "gpt2-tiny" / "data.jsonl"
        rows = [json.loads(line) for line in data.read_text().splitlines()][:7]
        for flags in ["--schedule zbv", "--composed"]:
            step = self.train(self.folder / "exact", data, f"--batch-size 7 --steps 1 {flags}")[0]
            self.assert_step_agrees(step, load(self.folder / "exact"), rows)
            exact, tanh = (mean_loss(load(path), rows).item() for path in [self.folder / "exact", data.parent])
            self.assertLess(abs(step["loss"] - exact), abs(step["loss"] - tanh) / 4)

    def test_windows_biases_and_nulls_of_each_family_agree_with_transformers(self):
        sliding = {"use_sliding_window": True, "sliding_window": 5}
        for number, (family, changes) in enumerate(
            [
                ("mistral", {"sliding_window": None, "head_dim": None}),
                ("qwen2", sliding | {"layer_types": None, "max_window_layers": 1, "num_key_value_heads": None}),
                ("qwen2", {"sliding_window": 3, "layer_types": None, "max_window_layers": 0, "attention_bias": False}),
                (
                    "qwen3",
                    sliding | {"layer_types": ["sliding_attention", "full_attention"] * 2, "attention_bias": True},
                ),
            ]
        ):
            config = json.loads((REFERENCE / f"{family}-tiny" / "config.json").read_text())
            (self.folder / "config.json").write_text(json.dumps(config | changes | {"initializer_range": 0.2}))
            data = REFERENCE / f"{family}-tiny" / "data.jsonl"
            rows = [json.loads(line) for line in data.read_text().splitlines()]
            steps = self.train(self.folder, data, "--batch-size 7 --lr 0.01 --steps 3")
            self.train(self.folder, data, f"--batch-size 7 --lr 0.01 --steps 2 --export out{number}")
            self.assert_step_agrees(steps[2], load(self.folder / f"out{number}"), rows[14:21])

    def test_peft_and_transformers_compute_our_loss_from_an_adapter_merged_or_not(self):
        for family, targets in [("gpt2", "all-linear"), ("llama", "q_proj,down_proj"), ("qwen3", "all-linear")]:
            data = REFERENCE / f"{family}-tiny" / "data.jsonl"
            rows = [json.loads(line) for line in data.read_text().splitlines()][21:28]
            flags = f"--batch-size 7 --lr 0.02 --lora-rank 4 --lora-alpha 10 --lora-targets {targets}"
            step = self.train(data.parent, data, f"{flags} --steps 4")[3]
            self.assertGreater(abs(step["loss"] - mean_loss(load(data.parent), rows).item()), 5e-3)
            self.train(data.parent, data, f"{flags} --steps 3 --export out")
            adapted = PeftModel.from_pretrained(load(data.parent), self.folder / "out", is_trainable=True)
            self.assert_step_agrees(step, adapted.eval(), rows)
            self.assert_near(step["loss"], mean_loss(load(self.folder / "out"), rows).item(), 1e-4)
            self.train(data.parent, data, f"{flags} --steps 3 --export merged --merge --ranks 3")
            self.assert_near(step["loss"], mean_loss(load(self.folder / "merged"), rows).item(), 1e-4)

    def test_adapters_of_the_tables_agree_with_peft_before_and_after_training(self):
        for (family, tables), settings in itertools.product(
            [("llama", ["embed_tokens", "lm_head"]), ("gpt2", ["wte", "lm_head"])],
            [
                lambda tables: {"target_modules": tables},
                lambda tables: {"modules_to_save": tables},
                lambda tables: {"modules_to_save": ["lm_head", "ln_f", "norm"]},
                lambda tables: {"modules_to_save": tables, "ensure_weight_tying": True},
                lambda tables: {"trainable_token_indices": list(range(0, 90, 3))},
                lambda tables: {"trainable_token_indices": {name: list(range(40)) for name in tables}},
            ],
        ):
            with self.subTest(family, **settings([*tables])):
                data = REFERENCE / f"{family}-tiny" / "data.jsonl"
                rows = [json.loads(line) for line in data.read_text().splitlines()]
                config = LoraConfig(task_type="CAUSAL_LM", r=3, init_lora_weights=False, **settings([*tables]))
                torch.manual_seed(0)
                adapted = get_peft_model(load(data.parent), config).eval()
                for weight in adapted.parameters():
                    weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
                adapted.save_pretrained(self.folder / "start")
                flags = "--batch-size 7 --lr 0.01 --schedule zbv --microbatches 3,4 --adapter start"
                steps = self.train(data.parent, data, f"{flags} --steps 3")
                self.assert_step_agrees(steps[0], adapted, rows[:7])
                self.train(data.parent, data, f"{flags} --steps 2 --export out")
                again = PeftModel.from_pretrained(load(data.parent), self.folder / "out", is_trainable=True)
                self.assert_step_agrees(steps[2], again.eval(), rows[14:21])
                self.train(data.parent, data, f"{flags} --steps 2 --export merged --merge")
                self.assert_near(steps[2]["loss"], mean_loss(load(self.folder / "merged"), rows[14:21]).item(), 1e-4)

    def test_transformers_4_and_5_compute_our_loss_from_an_export_with_scaled_positions(self):
        source = REFERENCE / "qwen3-yarn-tiny"
        rows = [json.loads(line) for line in (source / "data.jsonl").read_text().splitlines()][7:14]
        shutil.copytree(source, self.folder / "model")
        scalings = [{"rope_type": "default"}, {"rope_type": "dynamic", "factor": 2.0}]
        scalings += [{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "beta_fast": 2}]
        for scaling in scalings:
            config = json.loads((source / "config.json").read_text()) | {"rope_scaling": None}
            config["rope_parameters"] = scaling | {"rope_theta": 50.0}
            (self.folder / "model" / "config.json").write_text(json.dumps(config))
            step = self.train("model", source / "data.jsonl", "--batch-size 7 --lr 0.01 --steps 2")[1]
            self.train("model", source / "data.jsonl", "--batch-size 7 --lr 0.01 --steps 1 --export out")
            self.assert_step_agrees(step, load(self.folder / "out"), rows)
            self.assert_near(step["loss"], loss_in_transformers_4(self.folder / "out", rows), 1e-5)

    def test_adapters_that_peft_wrote_give_its_loss_and_gradient(self):
        patterns = {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 3}}
        for family, settings in [
            ("gpt2", {"fan_in_fan_out": True}),
            ("llama", {"target_modules": "all-linear", "use_rslora": True, **patterns}),
            ("qwen2", {"target_modules": ["k_proj", "o_proj"], "layers_to_transform": [1, 3]}),
            ("mistral", {"target_modules": r".*mlp\.\w+_proj", "exclude_modules": ["gate_proj"]}),
        ]:
            data = REFERENCE / f"{family}-tiny" / "data.jsonl"
            rows = [json.loads(line) for line in data.read_text().splitlines()][:7]
            config = LoraConfig(task_type="CAUSAL_LM", r=6, lora_alpha=9, init_lora_weights=False, **settings)
            torch.manual_seed(0)
            adapted = get_peft_model(load(data.parent), config).eval()
            adapted.save_pretrained(self.folder / family)
            step = self.train(data.parent, data, f"--batch-size 7 --steps 1 --schedule zbv --adapter {family}")[0]
            self.assert_step_agrees(step, adapted, rows)

    def test_greedy_output_equals_transformers(self):
        name, prompt = "distilbert/distilgpt2", "The wheel began to turn, and"
        tokenizer, found = AutoTokenizer.from_pretrained(name), self.generate(name, prompt, "--tokens 30 --ranks 2")
        self.assert_greedy_agrees(found, load(name), tokenizer, tokenizer(prompt)["input_ids"], 30)

    def test_an_adapter_teaches_smollm2_an_answer(self):
        name, question, answer = "HuggingFaceTB/SmolLM2-135M-Instruct", "Who made the wheel?", "Old Mira did. 🎆"
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        (self.folder / "chat.jsonl").write_text(json.dumps({"messages": turns}))
        self.train(name, self.folder / "chat.jsonl", "--lora-rank 8 --lr 2e-3 --steps 12 --ranks 1 --export out")
        self.assertEqual(self.generate(name, question, "--chat --adapter out --ranks 2"), answer + "\n")

        tokenizer, question = AutoTokenizer.from_pretrained(name), "Name three rivers."
        turns = [{"role": "user", "content": question}]
        tokens = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        found = self.generate(name, question, "--chat --adapter out --tokens 30")
        self.assert_greedy_agrees(found, load(self.folder / "out"), tokenizer, tokens, 30)

    def test_transformers_opens_a_bf16_export(self):
        data = REFERENCE / "qwen3-tiny" / "data.jsonl"
        rows = [json.loads(line) for line in data.read_text().splitlines()]
        steps = self.train(data.parent, data, "--batch-size 7 --steps 3")
        self.train(data.parent, data, "--batch-size 7 --steps 2 --export out --export-dtype bf16")
        self.assertEqual(AutoModelForCausalLM.from_pretrained(self.folder / "out").dtype, torch.bfloat16)
        self.assert_near(steps[2]["loss"], mean_loss(load(self.folder / "out"), rows[14:21]).item(), 2e-3)

    def test_tensorboard_reads_each_step_once_after_a_resume(self):
        data = REFERENCE / "gpt2-tiny" / "data.jsonl"
        flags = "--batch-size 7 --eval-fraction 0.2 --tensorboard events --checkpoint run --checkpoint-every 3 --resume"
        self.train(data.parent, data, f"{flags} --steps 5")
        shutil.rmtree(self.folder / "run" / "step-00000005")
        lines = self.train(data.parent, data, f"{flags} --steps 6 --lr 0")
        events = EventAccumulator(str(self.folder / "events")).Reload()
        for tag, key in [("train/loss", "loss"), ("train/lr", "lr"), ("eval/loss", "eval_loss")]:
            found, wanted = events.Scalars(tag), [line for line in lines if key in line]
            self.assertEqual([event.step for event in found], [line["step"] for line in wanted])
            for event, line in zip(found, wanted, strict=True):
                self.assert_near(event.value, line[key], 1e-6)

    def test_llama_options_and_the_byte_tokenizer_agree_with_transformers(self):
        config = json.loads((REFERENCE / "llama-tiny" / "config.json").read_text())
        scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        config["rope_parameters"] |= {"rope_type": "llama3", "original_max_position_embeddings": 24, **scaling}
        config |= {"vocab_size": 256, "max_position_embeddings": 192, "head_dim": 20, "initializer_range": 0.2}
        config |= {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "pad_token_id": 32}
        (self.folder / "config.json").write_text(json.dumps(config))
        data, _ = self.texts(lambda _: {"input_ids": []})
        steps = self.train(self.folder, data, "--steps 3")
        self.train(self.folder, data, "--steps 2 --export out")
        _, rows = self.texts(AutoTokenizer.from_pretrained(self.folder / "out"))
        self.assert_step_agrees(steps[2], load(self.folder / "out"), rows)


if __name__ == "__main__":
    unittest.main()
