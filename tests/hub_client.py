#!/usr/bin/env python3
"""Our hub client beside huggingface_hub, on a stand-in hub on loopback and in caches that either has filled.

    cargo build --example pipeline_gpt
    python tests/hub_client.py

PIPELINE_GPT may name another build of the example.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import unittest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug" / "examples" / "pipeline_gpt"
PROGRAM = os.environ.get("PIPELINE_GPT", BUILT)
CASE = ROOT / "tests" / "faults" / "export-templates"
FILES = {str(path.relative_to(CASE / "model")): path.read_bytes() for path in CASE.glob("model/**/*.*")}
COMMIT = "0123456789abcdef" * 2 + "01234567"


class Handler(BaseHTTPRequestHandler):
    """Serves `a/open`; `a/gated`, which needs the token `secret`; and `a/renamed`, which redirects to that."""

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_GET(self):
        token, path = self.headers["Authorization"], self.path.split("?")[0]
        self.server.requests.append((path, token))
        if self.server.storage is None:
            return self.answer(200, FILES[path[1:]])
        if "/renamed/" in path:
            return self.answer(307, Location=path.replace("/renamed/", "/gated/"))
        if "/gated/" in path and token != "Bearer secret":
            return self.answer(403 if token else 401, X_Error_Code="GatedRepo")
        if "/tree/" in path:
            names = [name for name in FILES if name.startswith(path.partition(COMMIT)[2][1:])]
            entries = [{"type": "file", "path": name, "size": len(FILES[name]), "oid": "0"} for name in names]
            return self.answer(200, json.dumps(entries).encode())
        name = path.partition("/resolve/")[2].partition("/")[2]
        if name not in FILES:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        tag = hashlib.sha1(FILES[name]).hexdigest()
        if name.endswith(".safetensors"):
            stored = {"Location": f"{self.server.storage}/{name}", "X_Linked_Size": len(FILES[name])}
            return self.answer(302, X_Repo_Commit=COMMIT, X_Linked_Etag=tag, **stored)
        return self.answer(200, FILES[name], X_Repo_Commit=COMMIT, ETag=tag)

    do_HEAD = do_GET


class HubClient(unittest.TestCase):
    def serve(self, storage):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.requests, server.storage, server.url = [], storage, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        return server

    def setUp(self):
        self.storage = self.serve(None)
        self.hub = self.serve(self.storage.url)
        self.new_home()

    def new_home(self):
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.cache = self.home / ".cache" / "huggingface" / "hub"
        self.hub.requests.clear()

    def start(self, command, variables):
        base = {"HOME": self.home, "HF_ENDPOINT": self.hub.url, "HF_HUB_DISABLE_TELEMETRY": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=base | variables, cwd=self.home, **pipes)

    def finish(self, process):
        printed = process.communicate(timeout=120)[0]
        return process.returncode, printed

    def start_ours(self, model, *flags, **variables):
        flags = ["--model", model, "--data", CASE / "data.jsonl", "--steps", "1", "--sample", "0", *flags]
        return self.start([PROGRAM, "--no-save", *flags], variables)

    def ours(self, model, *flags, **variables):
        return self.finish(self.start_ours(model, *flags, **variables))

    def theirs(self, model, names=tuple(FILES), **variables):
        script = f"from huggingface_hub import hf_hub_download as get; [get({model!r}, name) for name in {names!r}]"
        return self.finish(self.start([sys.executable, "-c", script], variables))

    def assert_succeeds(self, result):
        self.assertEqual(result[0], 0, result[1])

    def stamps(self):
        return {path: path.lstat().st_mtime_ns for path in self.cache.rglob("*")}

    def test_a_cache_that_the_real_client_filled_works_offline_and_is_not_written_to(self):
        self.assert_succeeds(self.theirs("a/open"))
        before = self.stamps()
        self.hub.requests.clear()
        self.assert_succeeds(self.ours("a/open", "--export", "out", HF_HUB_OFFLINE="1"))
        self.assertEqual((self.hub.requests, self.stamps()), ([], before))
        self.assertTrue((self.home / "out" / "additional_chat_templates" / "tool_use.jinja").exists())

    def test_it_also_works_when_the_hub_is_down_or_the_cache_cannot_be_written(self):
        self.assert_succeeds(self.theirs("a/open"))
        down = self.serve(None)
        down.shutdown()
        down.server_close()
        self.assert_succeeds(self.ours("a/open", HF_ENDPOINT=down.url))
        # Permissions do not bind root, so files stand where folders would have to be made.
        (self.cache / ".locks").rename(self.home / "locks")
        for blocked in [self.cache / ".locks", self.cache / "models--a--open" / ".no_exist"]:
            blocked.touch()
        self.assert_succeeds(self.ours("a/open"))

    def test_a_cache_with_weights_alone_does_not_train_on_bytes_offline(self):
        self.assert_succeeds(self.theirs("a/open", ("config.json", "model.safetensors")))
        code, printed = self.ours("a/open", HF_HUB_OFFLINE="1")
        self.assertEqual(code, 2, printed)
        self.assertIn("tokenizer is not in the cache", printed)
        self.assert_succeeds(self.ours("a/open"))

    def test_jobs_fill_one_cache_at_once_and_the_real_client_reads_it(self):
        for job in [self.start_ours("a/open") for _ in range(4)]:
            self.assert_succeeds(self.finish(job))
        self.assertEqual(len(self.storage.requests), 1)
        self.assert_succeeds(self.theirs("a/open", HF_HUB_OFFLINE="1"))
        snapshot = self.cache / "models--a--open" / "snapshots" / COMMIT
        found = {str(path.relative_to(snapshot)): path.read_bytes() for path in snapshot.rglob("*") if path.is_file()}
        self.assertEqual(found, FILES)

    def test_a_second_run_asks_for_nothing_and_rewrites_nothing(self):
        self.assert_succeeds(self.ours("a/open"))
        before = self.stamps()
        self.hub.requests.clear()
        self.assert_succeeds(self.ours("a/open", "--transport", "tcp"))
        self.assertEqual((self.hub.requests, self.stamps()), ([], before))

    def test_the_token_follows_a_rename_but_not_to_another_origin(self):
        for client in [self.theirs, self.ours]:
            self.new_home()
            self.assert_succeeds(client("a/renamed", HF_TOKEN="secret"))
        self.assertEqual({token for _, token in self.storage.requests}, {None})

    def test_both_send_the_same_token_and_go_offline_alike(self):
        cases = [{"HF_TOKEN": value} for value in ["", " secret\n"]]
        cases += [{"HUGGING_FACE_HUB_TOKEN": "old"}, {"HF_TOKEN": "", "HF_TOKEN_PATH": "~/saved"}]
        cases += [{"HF_TOKEN": "secret", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, {"TRANSFORMERS_OFFLINE": "1"}]
        cases += [{"HF_HUB_OFFLINE": value} for value in ["False", "no", "Yes"]]
        cases += [{"XDG_CACHE_HOME": "~/caches"}, {"HF_HOME": "$HOME/hf"}, {"HUGGINGFACE_HUB_CACHE": "old"}]

        def outcome(client, variables):
            self.new_home()
            (self.home / "saved").write_text("from-file\n")
            succeeded = client("a/open", **variables)[0] == 0
            places = [path.relative_to(self.home) for path in self.home.rglob("snapshots")]
            return succeeded, {token for path, token in self.hub.requests if "/a/open/" in path}, places

        for variables in cases:
            with self.subTest(variables):
                self.assertEqual(outcome(self.ours, variables), outcome(self.theirs, variables))

    def test_a_refusal_mentions_gated_models(self):
        for variables in [{}, {"HF_TOKEN": "wrong"}]:
            code, printed = self.ours("a/gated", **variables)
            self.assertEqual(code, 2, printed)
            self.assertIn("is gated", printed)
            self.assertIn("HF_TOKEN", printed)


if __name__ == "__main__":
    unittest.main()
