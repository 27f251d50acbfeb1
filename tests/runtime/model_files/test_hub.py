"""Models by hub id, against a stand-in hub. Its client reads its variables once, at import."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from support.inputs import ggufs

MAIN, OLD = "a" * 40, "b" * 40
FIND = """
import json, sys
from baton.runtime.errors import ModelError
from baton.runtime.model_files.locate import find_model

for model, revision in json.loads(sys.argv[1]):
    try:
        print(find_model(model, revision, weights=True).path)
    except ModelError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        owner, name, *rest = path.removeprefix("/api/models").split("/")[1:]
        verb, revision, *file = rest or ("revision", "main")
        files, commit = (
            self.server.repos.get(name),
            {"main": MAIN, "v1": OLD}.get(revision, revision),
        )
        if files is None or self.headers["authorization"] != "Bearer secret":
            return self.answer(401, b"")
        if commit not in (MAIN, OLD):
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        tags = {each: hashlib.sha1(data).hexdigest() for each, data in files.items()}
        if verb == "resolve":
            file = "/".join(file)
            self.server.fetched.add(file)
            return self.answer(200, files[file], {"X-Repo-Commit": commit, "ETag": tags[file]})
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files]
        info = {
            "id": f"{owner}/{name}",
            "sha": "c" * 40 if name == "mirrored" else commit,
            "siblings": [{"rfilename": n} for n in files],
        }
        return self.answer(200, json.dumps(tree if verb == "tree" else info).encode())

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for header in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))


@pytest.fixture
def hub(tmp_path):
    whole, part = (
        ggufs.write(tmp_path / "a.gguf", "llama", {"split.count": n}).read_bytes() for n in (1, 2)
    )
    quants = (
        "m-Q4_K_M",
        "m-Q4_K_M-00001-of-00001",
        "m-Q8_0",
        "Q3/m-Q3_K_L-00001-of-00002",
        "Q3/m-Q3_K_L-00002-of-00002",
    )
    older = "config.json", "vocab.json", "merges.txt", "pytorch_model.bin", "tf_model.h5"
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = set()
        server.repos = {
            "quants": {f"{n}.gguf": part if "-of-" in n else whole for n in quants}
            | {"config.json": b"{}"},
            "older": dict.fromkeys(older, b"{}"),
            "tools": dict.fromkeys((*older, "additional_chat_templates/tool_use.jinja"), b"{}"),
            "mirrored": dict.fromkeys(older, b"{}"),
            "both": dict.fromkeys(("config.json", "model.safetensors", "pytorch_model.bin"), b"{}")
            | {"m-Q4_0.gguf": whole},
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def find(*models, **variables):
            own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": "secret"}
            own |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
            wanted = [(m, None) if isinstance(m, str) else m for m in models]
            server.fetched.clear()
            command = [sys.executable, "-P", "-c", FIND, json.dumps(wanted)]
            output = subprocess.check_output(command, env=os.environ | own | variables, text=True)
            return output.splitlines(), set(server.fetched)

        yield find
        server.shutdown()


def test_only_the_quant_that_is_named_is_fetched_and_then_works_offline(hub):
    (split, missing), fetched = hub("o/quants:q3_k_l", "o/quants:Q5_0")
    assert split.endswith(f"{MAIN}/Q3/m-Q3_K_L-00001-of-00002.gguf")
    assert fetched == {f"Q3/m-Q3_K_L-0000{n}-of-00002.gguf" for n in (1, 2)}
    assert "no single Q5_0 file" in missing
    assert "m-Q8_0.gguf" in missing
    (again, other), fetched = hub("o/quants:Q3_K_L", "o/quants:Q8_0", HF_HUB_OFFLINE="1")
    assert (again, fetched) == (split, set())
    assert "not in the cache, and HF_HUB_OFFLINE is set" in other
    assert hub("o/quants")[1] == {"m-Q4_K_M.gguf"}


def test_one_format_of_weights_is_fetched(hub):
    assert hub("o/older")[1] == {"config.json", "vocab.json", "merges.txt", "pytorch_model.bin"}
    (_, plain), fetched = hub("o/both:Q4_0", "o/both")
    assert fetched == {"m-Q4_0.gguf", "config.json", "model.safetensors"}
    assert plain.endswith(MAIN)


def test_the_template_for_tools_is_fetched(hub):
    assert "additional_chat_templates/tool_use.jinja" in hub("o/tools")[1]


def test_a_revision_is_fetched_and_a_wrong_one_or_a_missing_token_is_named(hub):
    (old, wrong), _ = hub(("o/both", "v1"), ("o/both", "v9"))
    assert old.endswith(OLD)
    assert wrong == "o/both has no revision v9; check --revision"
    assert hub(("o/both", "v1"), HF_HUB_OFFLINE="1")[0] == [old]
    assert "set HF_TOKEN" in hub("o/older", HF_TOKEN="")[0][0]


def test_a_mirror_whose_listing_names_a_commit_that_it_lacks_still_gives_the_model(hub):
    (folder,), fetched = hub("o/mirrored")
    assert folder.endswith(MAIN)
    assert "pytorch_model.bin" in fetched
