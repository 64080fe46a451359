#!/usr/bin/env python3
"""Our tokens against AutoTokenizer's: for hub tokenizers, for small ones of each style that are made here, and for chats.

cargo build --example show_tokens
python tests/tokens.py
"""

import json
import os
import random
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug" / "examples" / "show_tokens"
PROSE = (ROOT / "tests" / "data" / "prose.txt").read_text()
ODD = [
    "  ",
    "\n",
    "\n\n\n",
    "\t",
    " 1234567 ",
    "naïve",
    "e\u0301",
    "ﬁ",
    "火",
    "🙂",
    "It's",
    "WHEEL",
    "<new>",
    " <new> ",
]
ODD += ["<s>", "</s>", "<|endoftext|>", "<mask>", "[MASK]", "<extra_id_0>", "<pad>", "<|im_start|>", "<img>", " <tool>"]
TEXTS = ["The wheel began to turn.", " two  spaces ", *(f"a{odd}wheel {odd} b" for odd in ODD)]
HUB = [
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/roberta-base",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
]
SPECIAL = ["<unk>", "<s>", "</s>", "<pad>"]
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}


def long_text():
    """Several windows long, with runs that have no space or no variety lying across the places where windows meet."""
    draw, words = random.Random(0), PROSE.split()

    def mixed(until, text):
        parts, size = [text], len(text.encode())
        while size < until:
            parts.append(draw.choice(ODD) if draw.random() < 0.2 else " " + draw.choice(words))
            size += len(parts[-1].encode())
        return "".join(parts)

    text = mixed(2 * 65536 - 3001, "The") + "".join(draw.choices("0123456789", k=6000))
    text = mixed(3 * 65536 - 2500, text) + " " * 5001
    text = mixed(4 * 65536 - 2500, text) + "".join(draw.choices("火車無一行", k=2000))
    return mixed(5 * 65536 + 9000, text) + " end"


def made(style):
    """A small tokenizer, trained on the bundled text."""
    bpe = trainers.BpeTrainer(vocab_size=500, special_tokens=SPECIAL, show_progress=False)
    trainer, tokenizer = bpe, Tokenizer(models.BPE())
    if style in ("byte-level", "prefix-space", "split"):
        bpe.initial_alphabet = pre_tokenizers.ByteLevel.alphabet()
        steps = [pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+"), "isolated")] if style == "split" else []
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=style == "prefix-space", use_regex=not steps))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif style == "llama-2":
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif style == "unigram":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Strip()])
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        trainer = trainers.UnigramTrainer(
            vocab_size=200, special_tokens=SPECIAL, unk_token="<unk>", show_progress=False
        )
    elif style == "words":
        tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
        trainer = trainers.WordLevelTrainer(special_tokens=SPECIAL, show_progress=False)
    tokenizer.train_from_iterator([*PROSE.splitlines(), "12 123 0123456789 火車 無一行"], trainer)
    if style in ("llama-2", "split"):
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    if style == "unigram":
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
        tokenizer.enable_truncation(5)
        tokenizer.enable_padding(length=50, pad_id=3, pad_token="<pad>")
    file = json.loads(tokenizer.to_str())
    if style == "llama-2":
        vocab = file["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    return file


def added(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "single_word": False, "normalized": False} | flags


class Case(unittest.TestCase):
    def folder(self, files, model_type="gpt2", context=256, **config):
        """A model with no weights. A file is given as its text, its JSON, or a path to copy."""
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        config |= {"model_type": model_type, "vocab_size": 260_000, "max_position_embeddings": context}
        config |= {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        for name, contents in (files | {"config.json": config}).items():
            if isinstance(contents, Path):
                shutil.copyfile(contents, folder / name)
            else:
                (folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))
        return folder

    def ours(self, folder, name, text):
        (folder / name).write_text(text)
        done = subprocess.run([PROGRAM, folder, folder / name], capture_output=True, text=True, check=False)
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


class Tokens(Case):
    long = long_text()

    def assert_agrees(self, folder, long=False):
        theirs = AutoTokenizer.from_pretrained(folder)
        rows, errors = self.ours(folder, "rows.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
        self.assertEqual(len(rows), len(TEXTS), errors)
        for row, text in zip(rows, TEXTS):
            self.assertEqual(row["inputs"][:1] + row["labels"], theirs(text)["input_ids"], text)
        text = self.long if long else " ".join(TEXTS)
        rows, errors = self.ours(folder, "text.txt", text)
        self.assertTrue(rows, errors)
        found = rows[0]["inputs"][:1] + [token for row in rows for token in row["labels"]]
        expected = theirs(text, verbose=False)["input_ids"]
        first = next((at for at, pair in enumerate(zip(found, expected)) if pair[0] != pair[1]), None)
        self.assertEqual((first, len(found)), (None, len(expected)))

    def test_hub_tokenizers_with_and_without_their_tokenizer_json(self):
        wanted = ["tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"]
        for name in HUB:
            source = Path(snapshot_download(name, allow_patterns=wanted))
            files = {path.name: path for pattern in wanted for path in source.glob(pattern)}
            kind = type(AutoTokenizer.from_pretrained(name)).__name__
            with self.subTest(name):
                self.assert_agrees(self.folder(files, tokenizer_class=kind), long=True)
            if "vocab.json" in files or "vocab.txt" in files:
                with self.subTest(name, older=True):
                    del files["tokenizer.json"]
                    self.assert_agrees(self.folder(files, tokenizer_class=kind))

    def test_a_long_text_in_each_style(self):
        for style in ["byte-level", "prefix-space", "split", "llama-2", "unigram", "words"]:
            with self.subTest(style):
                files = {"tokenizer.json": made(style), "tokenizer_config.json": PLAIN}
                self.assert_agrees(self.folder(files), long=True)
        for legacy in [False, True]:
            with self.subTest(legacy=legacy):
                settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
                files = {"tokenizer.json": made("llama-2"), "tokenizer_config.json": settings}
                self.assert_agrees(self.folder(files, "llama"), long=True)

    def test_each_class_with_each_setting(self):
        classes = [None, "TokenizersBackend", "GPT2TokenizerFast", "LlamaTokenizerFast", "GPTNeoXTokenizer"]
        settings = [
            {},
            {"add_prefix_space": True, "add_bos_token": True, "add_eos_token": True, "bos_token": "<s>"},
            {"add_prefix_space": False, "add_bos_token": False, "split_special_tokens": True, "unk_token": None},
            {"pad_token": "<new>", "additional_special_tokens": ["<tool>"], "extra_special_tokens": {}},
            {"extra_special_tokens": {"image_token": "<img>"}, "mask_token": added("<mask>", __type="AddedToken")},
            {
                "added_tokens_decoder": {
                    "2": added("</s>", rstrip=True, special=True),
                    "900": added("<new>", lstrip=True),
                }
            },
        ]
        for style, model_type in [("split", "gpt2"), ("llama-2", "llama")]:
            file = made(style)
            for kind in [*classes, "Qwen2Tokenizer", "Qwen3_5Tokenizer", "GemmaTokenizer", "RobertaTokenizer"]:
                # transformers cannot encode with Gemma's class and no unknown token.
                for setting in (own for own in settings if kind != "GemmaTokenizer" or "unk_token" not in own):
                    with self.subTest(style=style, kind=kind, setting=setting):
                        config = setting | ({"tokenizer_class": kind} if kind else {})
                        files = {"tokenizer.json": file, "tokenizer_config.json": config}
                        self.assert_agrees(self.folder(files, model_type))

    def test_the_family_decides_the_class_where_transformers_lets_it(self):
        newer = ["mixtral", "qwen3_moe", "gpt_oss", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text"]
        for model_type in ["mistral", "qwen2", "qwen3", *newer]:
            for style in ["split", "llama-2"]:
                for kind in [None, "PreTrainedTokenizerFast", "LlamaTokenizer", "Qwen2Tokenizer", "GPT2TokenizerFast"]:
                    with self.subTest(model_type=model_type, style=style, kind=kind):
                        settings = {"bos_token": "<s>"} | ({"tokenizer_class": kind} if kind else {})
                        files = {"tokenizer.json": made(style), "tokenizer_config.json": settings}
                        self.assert_agrees(self.folder(files, model_type, num_key_value_heads=2))

    def test_settings_in_the_older_files(self):
        file = made("byte-level")
        merges = "#version: 0.2\n" + "".join(" ".join(pair) + "\n" for pair in file["model"]["merges"])
        older = {"vocab.json": file["model"]["vocab"], "merges.txt": merges}
        special = {"bos_token": added("<s>", lstrip=True), "pad_token": "<new>", "additional_special_tokens": ["<img>"]}
        cases = [
            {},
            {"special_tokens_map.json": special},
            {
                "special_tokens_map.json": special,
                "tokenizer_config.json": {"add_bos_token": True, "pad_token": "<pad>"},
            },
            {"special_tokens_map.json": special, "tokenizer_config.json": {"added_tokens_decoder": {}}},
            {"special_tokens_map.json": special, "added_tokens.json": {"<tool>": 501, "<new>": 500, "wheel": 502}},
            {"tokenizer_config.json": {"add_eos_token": True, "add_prefix_space": True, "eos_token": "</s>"}},
        ]
        for vocabulary in [older, {"tokenizer.json": file}]:
            for files in cases:
                with self.subTest(vocabulary=list(vocabulary), files=files):
                    self.assert_agrees(self.folder(vocabulary | files))

    def test_what_cannot_be_matched_is_refused(self):
        file = made("byte-level")
        cases = [
            ({"tokenizer.model": ""}, "no tokenizer.json"),
            ({"vocab.json": file["model"]["vocab"]}, "no tokenizer.json"),
            ({"tokenizer_config.json": {"tokenizer_class": "ByT5Tokenizer"}}, "ByT5Tokenizer"),
            ({"tokenizer.json": file, "tokenizer_config.json": {"tokenizer_class": "CLIPTokenizer"}}, "CLIPTokenizer"),
            ({"tokenizer.json": file, "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["a.B"]}}}, "auto_map"),
            ({"tokenizer.json": made("words")}, "would read it as BPE"),
        ]
        for files, cause in cases:
            rows, errors = self.ours(self.folder(files), "text.txt", PROSE)
            self.assertEqual(rows, [])
            self.assertIn(cause, errors)


def conversation(draw: random.Random, has_tools: bool, template: str) -> dict:
    """A row whose turns repeat each other's words. But for the plain template, which renders them alike whatever
    follows, only its last turn is scored, so that it is one document."""

    def words() -> str:
        return "ok" + "".join(
            draw.choices([" ok", " wheel", " naïve", " 火", "\n", " 12", ' "it\'s"'], k=draw.randrange(4))
        )

    def answer() -> dict:
        forms = [{"content": words()}, {"content": f"<think>{words()}</think>\n{words()}"}]
        forms = forms[:1] if template == "python" else forms
        forms += [{"content": words(), "reasoning_content": words()}] * (template == "reasoning")
        return {"role": "assistant", "weight": int(template == "plain")} | draw.choice(forms)

    messages = [{"role": "system", "content": words()}] * draw.randrange(2)
    for _ in range(1 if template == "python" else draw.randint(1, 3)):
        messages.append({"role": "user", "content": words()})
        for _ in range(draw.randrange(3) if has_tools and template != "python" else 0):
            call = {"type": "function", "function": {"name": "look", "arguments": {"z": words(), "a": [1, 2.5, None]}}}
            messages.append(answer() | draw.choice([{}, {"content": None}]) | {"tool_calls": [call]})
            messages.append({"role": "tool", "content": words()})
        messages.append(answer())
    messages[-1]["weight"] = int(template != "python")
    messages += [{"role": "user", "content": words()}] * draw.randrange(2) * (template == "plain")
    tools = [{"type": "function", "function": {"name": "look", "description": "<é>"}}] if has_tools else None
    return {"messages": messages, "tools": tools}


class Chats(Case):
    def assert_rows(self, folder: Path, rows: list[dict], expected: list[dict]) -> None:
        found, errors = self.ours(folder, "rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        self.assertEqual(len(found), len(expected), errors)
        for row, ours, theirs in zip(rows, found, expected):
            self.assertEqual(ours, {"inputs": theirs["input_ids"][:-1], "labels": theirs["labels"][1:]}, row)

    def test_the_reference_case(self) -> None:
        case, wanted = ROOT / "tests" / "reference" / "chat", ["tokenizer*.json", "special_tokens_map.json"]
        source = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted))
        files = {path.name: path for pattern in wanted for path in source.glob(pattern)}
        rows, expected = (
            [json.loads(line) for line in (case / name).read_text().splitlines()]
            for name in ["rows.jsonl", "tokens.jsonl"]
        )
        self.assert_rows(self.folder(files, "llama", 8192), rows, expected)

    def test_turns_are_those_that_transformers_marks_even_without_the_marks(self) -> None:
        for style in ["split", "llama-2"]:
            files = {"tokenizer.json": made(style), "tokenizer_config.json": PLAIN}
            for path in sorted((ROOT / "tests" / "data" / "templates").iterdir()):
                template, draw = path.read_text(), random.Random(0)
                rows = [
                    conversation(draw, path.stem in ("reasoning", "python") and n % 2, path.stem) for n in range(60)
                ]
                folder = self.folder(files | {"chat_template.jinja": template}, "llama", 8192)
                theirs, expected = AutoTokenizer.from_pretrained(folder), []
                for row in rows:
                    done = theirs.apply_chat_template(row["messages"], row["tools"], return_assistant_tokens_mask=True)
                    mask = "".join(map(str, done["assistant_masks"]))
                    mask = (
                        mask
                        if path.stem == "plain"
                        else re.sub("1" if path.stem == "python" else "1(?=.*01)", "0", mask)
                    )
                    labels = [token if bit == "1" else -100 for token, bit in zip(done["input_ids"], mask)]
                    expected.append({"input_ids": done["input_ids"], "labels": labels})
                with self.subTest(path.stem, style=style):
                    self.assert_rows(folder, rows, expected)
                # That one only tries Jinja's ways, and has no turns to score.
                if path.stem != "python":
                    unmarked = re.sub(r"\bgeneration ", "if true ", template).replace("endgeneration", "endif")
                    with self.subTest(path.stem, style=style, marks=False):
                        self.assert_rows(
                            self.folder(files | {"chat_template.jinja": unmarked}, "llama", 8192), rows, expected
                        )


if __name__ == "__main__":
    unittest.main()
