"""`python -m tests.preflight.local_hub FOLDER`: checks each FOLDER/*.job against a hub that this process serves.

The hub's address is read when the libraries are imported, so this needs a process of its own. The hub has one private
dataset, with the files of FOLDER/data. Each job's report, and the files that were fetched for it, go to NAME.result.
"""

import hashlib
import json
import os
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlparse

NAME, TOKEN, COMMIT = "owner/rows", "hf_of_the_config", "1" * 40


class Hub(BaseHTTPRequestHandler):
    files: dict[str, bytes]
    fetched: set[str]

    def answer(self):
        path = unquote(urlparse(self.path).path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        listing = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in self.files.items()]
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.send(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif re.fullmatch(f"/api/datasets/{NAME}(/revision/[^/]+)?", path):
            siblings = [{"rfilename": name} for name in self.files]
            self.send(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())
        elif re.fullmatch(f"/api/datasets/{NAME}/(tree|paths-info)/[^/]+/?", path):
            self.send(200, json.dumps(listing).encode())
        elif path.startswith(f"/datasets/{NAME}/resolve/") and Path(path).name in self.files:
            self.send_file(Path(path).name)
        else:
            self.send(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})

    do_GET = do_HEAD = do_POST = answer

    def send_file(self, name):
        data = self.files[name]
        if self.command == "GET":
            self.fetched.add(name)
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            self.send(206, data[int(part[1]) : int(part[2] or len(data)) + 1], headers)
        else:
            self.send(200, data, headers)

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def main(folder):
    Hub.files = {path.name: path.read_bytes() for path in sorted((folder / "data").iterdir())}
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    Thread(target=server.serve_forever, daemon=True).start()
    os.environ |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(folder / "home")}
    os.environ |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    import datasets

    from tests.preflight import jobs

    datasets.config.USE_PARQUET_EXPORT = False  # That service has a host of its own.
    for path in sorted(folder.glob("*.job")):
        job, Hub.fetched = json.loads(path.read_text()), set()
        os.environ["HF_TOKEN"] = job["own_token"]
        report = jobs.check(job["config"], *job["options"], "--ignore", "layout,run")
        path.with_suffix(".result").write_text(json.dumps([report, sorted(Hub.fetched)]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
