"""The few routes of the Hub that a push and a load use, on the loopback address and in memory."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        path = urlparse(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"http://{self.headers['Host']}"
        if fault := self.server.faults.get(path.split("/")[-2]):  # "repos" or "commit"
            if fault == "drop":
                return self.connection.close()
            return self.answer({"error": "Not for you"}, fault)
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization'] or 'me'}/{asked['name']}"
            self.server.repos.setdefault(repo, {})
            self.server.private.setdefault(repo, asked.get("visibility") == "private")
            return self.answer({"url": f"{url}/{repo}"})
        if "/preupload/" in path:
            modes = [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self.answer({"files": modes})
        if match := re.fullmatch("/api/models/(.+)/commit/main", path):
            files = self.server.repos[match[1]]
            for entry in map(json.loads, body.splitlines()):
                if entry["key"] == "file":
                    files[entry["value"]["path"]] = base64.b64decode(entry["value"]["content"])
                elif entry["key"] == "deletedFile":
                    del files[entry["value"]["path"]]
            self.server.history[commit_of(files)] = dict(files)
            self.server.commits.append((match[1], set(files)))
            return self.answer(
                {"commitUrl": f"{url}/{match[1]}/commit/{commit_of(files)}", "commitOid": commit_of(files)}
            )
        self.answer({})

    def do_GET(self):
        match = re.fullmatch(
            "(?:/api/models)?/([^/]+/[^/]+)(?:/(\\w+)/([^/]+)/?(.*))?", unquote(urlparse(self.path).path)
        )
        if not match or match[1] not in self.server.repos:
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        repo, route, revision, name = match.groups()
        if repo in self.server.tokens and self.headers["Authorization"] != f"Bearer {self.server.tokens[repo]}":
            return self.answer({}, 401, X_Error_Code="GatedRepo")
        files = self.server.history.get(revision, self.server.repos[repo])
        commit = commit_of(files)
        if route in (None, "revision"):
            about = {"id": repo, "sha": commit, "private": self.server.private[repo]}
            return self.answer({**about, "siblings": [{"rfilename": path} for path in files]})
        if route == "tree" and not name:
            entries = [{"path": k, "size": len(v), "oid": hashlib.sha1(v).hexdigest()} for k, v in files.items()]
            return self.answer([{"type": "file", **entry} for entry in entries])
        if route == "resolve" and name in files:
            return self.answer(files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"', X_Repo_Commit=commit)
        self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    do_HEAD = do_GET


@contextmanager
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos = {}
        server.private = {}
        server.faults = {}
        server.history = {}
        server.commits = []
        server.tokens = {}  # the one token that may read a gated repository
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
