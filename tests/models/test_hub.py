"""Downloads, through the real client, from a stand-in for the hub on this machine."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest
from test_pretrained import Checkpoint

pytest.importorskip("huggingface_hub")

COMMIT = "0" * 40
PROGRAM = """
import sys
from miniflow.models import from_pretrained
for name in sys.argv[1:]:
    try:
        print(from_pretrained(name).config.arch)
    except ValueError as error:
        print(error)
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """Has the models own/open and own/gated. To a stranger, any other name is a 401."""

    def answer(self):
        files, (path, _, _) = self.server.files, self.path.partition("?")
        if "own/open" not in path and "own/gated" not in path:
            return 401, b"{}", {"X-Error-Message": "Invalid username or password."}
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": x, "size": len(files[x]), "oid": COMMIT} for x in files
            ]
            return 200, json.dumps(tree).encode(), {}
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            return 200, json.dumps({"id": "own", "sha": COMMIT, "siblings": siblings}).encode(), {}
        if "own/gated" in path:
            return 401, b"{}", {"X-Error-Code": "GatedRepo"}
        self.server.fetched.add(name := path.rpartition("/")[2])
        etag = hashlib.sha1(files[name]).hexdigest()
        return 200, files[name], {"X-Repo-Commit": COMMIT, "ETag": etag}

    def do_GET(self):
        status, body, headers = self.answer()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def test_the_index_names_the_shards_and_a_refusal_has_its_reason(tmp_path):
    Checkpoint(folder := tmp_path / "model", "llama").shard()
    files = {
        path.name.replace("model-", "part-"): path.read_bytes().replace(b'"model-0', b'"part-0')
        for path in folder.iterdir()
    }
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.fetched = files | {"model-old.safetensors": b"unused"}, set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        environment = {key: x for key, x in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "*"}
        environment |= {"HF_HOME": str(tmp_path / "cache"), "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", PROGRAM, "own/open", "own/gated", "own/mistyped"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    loaded, gated, mistyped = done.stdout.splitlines()
    assert loaded == "llama" and server.fetched == set(files)
    assert "is gated" in gated and "HF_TOKEN" in gated and "check the spelling" in mistyped
