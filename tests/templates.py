#!/usr/bin/env python3
"""The three rules of conversations, on every chat template of the installed TRL package, judged by Jinja itself.

    pip install transformers && pip install --no-deps trl
    cargo build --example show_tokens
    python tests/templates.py

A row is trained on by the rules, or refused because the template itself fails on it or drops a part of it.
"""

import importlib.util
import itertools
import json
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

import jinja2
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug" / "examples" / "show_tokens"
TEMPLATES = sorted((Path(importlib.util.find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
SPECIAL = r"<\|[\w:▁]+\|?>|<｜[\w▁]+｜>|<\w+\|>|<(?:start|end)_of_\w+>|</?assistant>"
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "It."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "ZzTool", "parameters": PARAMETERS}}]


def say(role, content, **more):
    return {"role": role, "content": content} | more


def call(value, **more):
    function = {"name": "tide", "arguments": json.dumps({"port": value})}
    return say("assistant", None, tool_calls=[{"id": "abcdefghi", "type": "function", "function": function}], **more)


RESULT = say("tool", "ZzResult", tool_call_id="abcdefghi", name="tide")
ASK, ASK_AGAIN = say("user", "ZzAsk"), say("user", "ZzAgain")
ROWS = {
    "turns": [ASK, say("assistant", "ZzOne"), ASK_AGAIN, say("assistant", "ZzTwo")],
    "system": [say("system", "ZzRule"), ASK, say("assistant", "ZzOne"), ASK_AGAIN, say("assistant", "ZzTwo")],
    "reasoning": [
        ASK,
        say("assistant", "ZzOne", reasoning_content="ZzWhy"),
        ASK_AGAIN,
        say("assistant", "ZzTwo", reasoning_content="ZzHow"),
    ],
    "tags": [
        ASK,
        say("assistant", "<think>\nZzWhy\n</think>\n\nZzOne"),
        ASK_AGAIN,
        say("assistant", "<think>\nZzHow\n</think>\n\nZzTwo"),
    ],
    "tools": [ASK, call("ZzPort"), RESULT, say("assistant", "ZzOne"), ASK_AGAIN, say("assistant", "ZzTwo")],
    "tools and reasoning": [
        ASK,
        call("ZzPort", reasoning_content="ZzWhy"),
        RESULT,
        say("assistant", "ZzOne", reasoning_content="ZzHow"),
        ASK_AGAIN,
        say("assistant", "ZzTwo"),
    ],
}


def signs(value):
    return set(re.findall(r"Zz[A-Z][a-z]+", value if isinstance(value, str) else json.dumps(value)))


def forms(messages):
    """The messages in each form that a server might hand to a template, with its variables."""
    for parts, parsed, blank, thinks in itertools.product([False, True], [True, False], ["", None], [False, True]):
        own = json.loads(json.dumps(messages))
        for message in own:
            message["content"] = message["content"] or blank
            if parts and message["content"]:
                message["content"] = [{"type": "text", "text": message["content"]}]
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning"] = message["reasoning_content"]
            for each in message.get("tool_calls", []) if parsed else []:
                each["function"]["arguments"] = json.loads(each["function"]["arguments"])
        yield own, {"enable_thinking": True, "thinking": True} if thinks else {}


def render(template, messages, tools, variables, prompts):
    try:
        settings = {"tools": tools, "chat_template": template, "add_generation_prompt": prompts}
        return render_jinja_template([messages], **settings, **NAMED, **variables)[0][0]
    except (jinja2.TemplateError, TypeError, ValueError, AttributeError):
        return None


def make_folder(folder, template):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted({*NAMED.values(), *re.findall(SPECIAL, template)}))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": "gpt2", "vocab_size": 999, "n_positions": 99999, "n_embd": 2, "n_layer": 1, "n_head": 1}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(NAMED | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "chat_template.jinja").write_text(template)
    return tokenizer


def scored_runs(tokenizer, printed):
    """For each run of scored tokens, the document's text before it, its own, and whether it ends in a special token."""
    for document in map(json.loads, printed.splitlines()):
        tokens, at = document["inputs"] + document["labels"][-1:], 1
        for is_scored, run in itertools.groupby(label != -100 for label in document["labels"]):
            end = at + len(list(run))
            if is_scored:
                before, own = (tokenizer.decode(part, False) for part in [tokens[:at], tokens[at:end]])
                last = next(token for token in reversed(tokens[at:end]) if tokenizer.decode([token], False).strip())
                yield before, own, last > 255
            at = end


class Templates(unittest.TestCase):
    def assert_rules(self, template, messages, tools, runs):
        for index in [index for index, message in enumerate(messages) if message["role"] == "assistant"]:
            # Nothing vanishes or is encoded twice, and the turn's closing token is scored.
            found = [run for run in runs if signs(run[1]) & signs(messages[index])]
            own = "".join(text for _, text, _ in found)
            self.assertEqual(sorted(re.findall(r"Zz[A-Z][a-z]+", own)), sorted(signs(messages[index])), runs)
            self.assertNotRegex(own, r'\\"port|\{.port.: .ZzPort.\}"|\{\'port')
            self.assertTrue(found[-1][2], own)
            # The turn comes right after the prompt that it gets in use.
            before, whole = found[0][0], found[0][0] + found[0][1]
            prompts = (render(template, form[:index], tools, more, True) for form, more in forms(messages))
            self.assertTrue(any(p and whole.startswith(p) and signs(p) == signs(before) for p in prompts), whole)
        shown = signs("".join(before + own for before, own, _ in runs))
        self.assertEqual(shown, signs([messages, tools]))

    def assert_refusal_is_due(self, template, messages, tools, reason):
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for form, more in forms(messages):
            texts = [render(template, form[: at + 1 - cut], tools, more, cut == 1) for at in turns for cut in [0, 1]]
            if None not in texts and not any(bad in "".join(texts) for bad in ["{'type'", "{'port'", '\\"port']):
                self.assertNotEqual(signs("".join(texts)), signs([messages, tools]), reason)

    def test_every_template(self):
        self.assertGreater(len(TEMPLATES), 100)
        counts = dict.fromkeys(ROWS, 0)
        for path in TEMPLATES:
            folder, template = Path(self.enterContext(tempfile.TemporaryDirectory())), path.read_text()
            tokenizer = make_folder(folder, template)
            for name, messages in ROWS.items():
                tools = TOOLS if "tools" in name else None
                (folder / "row.jsonl").write_text(json.dumps({"messages": messages, "tools": tools}))
                done = subprocess.run(
                    [PROGRAM, folder, folder / "row.jsonl"], capture_output=True, text=True, check=False
                )
                with self.subTest(path.stem, row=name):
                    if done.returncode == 0:
                        self.assert_rules(template, messages, tools, list(scored_runs(tokenizer, done.stdout)))
                        counts[name] += 1
                    else:
                        self.assertNotIn(name, ["turns", "tags"], done.stderr)
                        self.assert_refusal_is_due(template, messages, tools, done.stderr)
        print(f"of {len(TEMPLATES)} templates, these train by the rules, and the rest refuse: {counts}")


if __name__ == "__main__":
    unittest.main()
