"""Serves each subfolder on loopback as the dataset `owner/FOLDER`, with as much of the API as the library uses."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        name, kind, _, *inner = (*unquote(url.path).partition("/datasets/owner/")[2].split("/"), "", "")
        self.folder = folder = self.server.folder / name
        path = folder.joinpath(*inner)
        if not folder.is_dir():
            self.reply(b"", 404, error="RepoNotFound")
        elif not path.exists():
            self.reply(b"", 404, error="EntryNotFound")
        elif kind == "resolve":
            self.reply(path.read_bytes())
        elif kind == "tree":
            self.entries(path.rglob("*") if "recursive=true" in url.query.lower() else path.iterdir())
        elif kind == "paths-info":
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.entries(folder / name for name in form["paths"] if (folder / name).exists())
        else:
            self.reply(json.dumps({"id": f"owner/{name}", "sha": COMMIT}).encode())

    do_HEAD = do_POST = do_GET

    def entries(self, paths):
        found = [
            {
                "type": "directory" if path.is_dir() else "file",
                "path": str(path.relative_to(self.folder)),
                "size": path.stat().st_size,
                "oid": COMMIT,
            }
            for path in paths
        ]
        self.reply(json.dumps(found).encode())

    def reply(self, body, status=200, error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = folder
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
