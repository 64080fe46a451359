#!/usr/bin/env python3
"""Our hub client beside huggingface_hub, on a stand-in hub on loopback and in caches that either has filled.

    cargo build --example pipeline_gpt
    python tests/hub_client.py

PIPELINE_GPT may name another build of the example.
"""

import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug" / "examples" / "pipeline_gpt"
PROGRAM = os.environ.get("PIPELINE_GPT", BUILT)
CASE = ROOT / "tests" / "faults" / "export-templates"
FILES = {str(path.relative_to(CASE / "model")): path.read_bytes() for path in CASE.glob("model/**/*.*")}
FILES["tokenizer.model"] = b"Only exports need it."
WEIGHTS = "model.safetensors"
COMMIT = "0123456789abcdef" * 2 + "01234567"


class Handler(BaseHTTPRequestHandler):
    """Serves `a/open`; `a/gated`, which needs the token `secret`; and `a/renamed`, which redirects to that."""

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        """Under a fault of `cut`, `stall`, `slow`, `unframed` or `wrong`, the body is sent that way."""
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            if self.fault != "unframed" or name == "X_Repo_Commit":
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        body = body if self.command == "GET" else b""
        body = body[:-1] + b"!" if self.fault == "wrong" else body
        body = body[: len(body) * 9 // 10] if self.fault in ("cut", "stall", "unframed") else body
        pieces = 20 if self.fault == "slow" else 1
        for piece in range(pieces):
            self.wfile.write(body[len(body) * piece // pieces : len(body) * (piece + 1) // pieces])
            time.sleep({"slow": 0.25, "stall": 5}.get(self.fault, 0))

    def do_GET(self):
        token, path = self.headers["Authorization"], self.path.split("?")[0]
        self.server.requests.append((path, token))
        faults = next((faults for end, faults in self.server.faults.items() if path.endswith(end)), [])
        self.fault = faults.pop(0) if faults else None
        if isinstance(self.fault, int):
            return self.answer(self.fault, Retry_After=3)
        if self.server.storage is None:
            whole, start = FILES[path[1:]], int(self.headers.get("Range", "bytes=0-")[6:-1])
            self.server.starts.append(start)
            return self.answer(
                206 if start else 200, whole[start:], Content_Range=f"bytes {start}-{len(whole) - 1}/{len(whole)}"
            )
        commit = path.partition("/resolve/")[2].partition("/")[0]
        commit = {"main": self.server.main, "v1": COMMIT}.get(commit, commit)
        if "/renamed/" in path:
            return self.answer(307, Location=path.replace("/renamed/", "/gated/"))
        if "/gated/" in path and token != "Bearer secret":
            return self.answer(403 if token else 401, X_Error_Code="GatedRepo")
        if "/tree/" in path:
            names = [name for name in FILES if name.startswith(path.rpartition("/")[2])]
            entries = [{"type": "file", "path": name, "size": len(FILES[name]), "oid": "0"} for name in names]
            return self.answer(200, json.dumps(entries).encode())
        name = path.partition("/resolve/")[2].partition("/")[2]
        if name not in FILES:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        tag = hashlib.sha1(FILES[name]).hexdigest()
        if name.endswith(".safetensors"):
            stored = {"Location": f"{self.server.storage}/{name}", "X_Linked_Size": len(FILES[name])}
            return self.answer(302, X_Repo_Commit=commit, X_Linked_Etag=tag, **stored)
        return self.answer(200, FILES[name], X_Repo_Commit=commit, ETag=tag)

    do_HEAD = do_GET


class HubClient(unittest.TestCase):
    def serve(self, storage):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.requests, server.storage, server.url = [], storage, f"http://127.0.0.1:{server.server_port}"
        server.faults, server.starts, server.main = {}, [], COMMIT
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
        self.new_home()
        self.assert_succeeds(self.ours("a/open", "--export", "out"))
        self.assertTrue((self.home / "out" / "tokenizer.model").exists())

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

    def cached(self, name):
        return [path.read_bytes() for path in self.cache.glob(f"*/snapshots/*/{name}")]

    def test_a_download_that_stalls_or_is_cut_goes_on_from_there_even_in_a_later_run(self):
        tenths = len(FILES[WEIGHTS]) * 9 // 10
        for faults in [["stall"], ["cut"], ["cut", 403, 403]]:
            self.new_home()
            self.storage.faults, self.storage.starts = {WEIGHTS: list(faults[:2])}, []
            if 403 in faults:
                self.assertEqual(self.ours("a/open")[0], 2)
            self.assert_succeeds(self.ours("a/open", HF_HUB_DOWNLOAD_TIMEOUT="1"))
            self.assertEqual((self.storage.starts, self.cached(WEIGHTS)), ([0, tenths], [FILES[WEIGHTS]]))

    def test_it_waits_as_long_as_a_busy_hub_asks(self):
        self.hub.faults, start = {"tokenizer.json": [429]}, time.monotonic()
        self.assert_succeeds(self.ours("a/open"))
        self.assertGreater(time.monotonic() - start, 3)

    def test_nothing_unverified_enters_the_cache(self):
        template = "additional_chat_templates/tool_use.jinja"
        for server, end, fault, name in [
            (self.hub, "tokenizer_config.json", 404, "tokenizer_config.json"),
            (self.hub, "tokenizer.json", "unframed", "tokenizer.json"),
            (self.hub, "additional_chat_templates", 429, template),
            (self.storage, WEIGHTS, "wrong", WEIGHTS),
        ]:
            with self.subTest(fault):
                self.new_home()
                server.faults = {end: [fault] * 99}
                self.assertEqual(self.ours("a/open")[0], 0 if fault == 404 else 2)
                self.assertEqual(self.cached(name) + list(self.cache.glob(f"*/.no_exist/*/{name}")), [])
                server.faults = {}
                self.assert_succeeds(self.ours("a/open"))
                self.assertEqual(self.cached(name), [FILES[name]])

    def two_hosts(self, *flags):
        """Rank 1 has a cache of its own."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        ranks = [{"RANK": "0"}, {"RANK": "1", "HF_HOME": self.home / "other"}]
        for process in [self.start_ours("a/open", *flags, **job, **rank) for rank in ranks]:
            self.assert_succeeds(self.finish(process))

    def test_all_ranks_use_the_commit_of_rank_0(self):
        self.assert_succeeds(self.ours("a/open"))
        self.hub.main = "f" * 40
        self.assert_succeeds(self.ours("a/open", HF_HOME=self.home / "other"))
        self.two_hosts()
        self.assertTrue((self.home / "other/hub/models--a--open/snapshots" / COMMIT / WEIGHTS).exists())

    def test_a_run_keeps_its_revision(self):
        self.hub.main = "f" * 40
        flags = ["--model", "a/open", "--revision", "v1", "--data", CASE / "data.jsonl", "--output", "run"]
        self.assert_succeeds(self.finish(self.start([PROGRAM, *flags], {})))
        self.assertIn(COMMIT, (self.home / "run" / "settings.toml").read_text())
        self.assert_succeeds(self.finish(self.start([PROGRAM, "--output", "run", "--resume", "--epochs", "2"], {})))
        self.assertEqual([path.name for path in self.cache.glob("*/snapshots/*")], [COMMIT])

    def test_ranks_wait_for_a_download_that_outlasts_their_deadline(self):
        self.assert_succeeds(self.ours("a/open"))
        self.storage.faults = {WEIGHTS: ["slow"]}
        self.two_hosts("--timeout", "2")

    def test_it_needs_no_locks_and_does_not_wait_for_ever_for_a_stopped_download(self):
        faults = self.home / "faults.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", faults, ROOT / "tests/pipeline/file_faults.c"], check=True)
        self.assert_succeeds(self.ours("a/open", LD_PRELOAD=faults, NO_LOCKS="1"))
        self.new_home()
        self.storage.faults, self.storage.starts = {WEIGHTS: ["slow"]}, []
        stopped = self.start_ours("a/open")
        self.addCleanup(lambda: (stopped.kill(), stopped.communicate()))
        while not self.storage.starts and stopped.poll() is None:
            time.sleep(0.01)
        stopped.send_signal(signal.SIGSTOP)
        code, printed = self.ours("a/open", HF_HUB_DOWNLOAD_TIMEOUT="2")
        self.assertEqual((code, "is not moving" in printed), (0, True), printed)


if __name__ == "__main__":
    unittest.main()
