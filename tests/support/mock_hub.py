"""A hub on loopback that takes uploads from the real client, by Git LFS."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

USER, WRITER, READER = "ana", "hf_writes", "hf_reads"
_REPO = r"([^/]+/[^/]+)"


@dataclass
class Repository:
    private: bool = True
    files: dict = field(default_factory=lambda: {".gitattributes": b""})

    @property
    def commit(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.received.append((self.command, path, body))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if status := hub.failure(path):
            return self._reply(status, {"error": "as the test wishes"})
        if path.startswith("/storage/"):
            hub.stored[hashlib.sha256(body).hexdigest()] = body
            return self._reply(200, {})
        if token not in (WRITER, READER):
            return self._reply(401, {"error": "Invalid credentials in Authorization header"})
        if self.command == "POST" and token != WRITER:
            return self._reply(403, {"error": "the token is read-only"})
        for pattern, route in self.ROUTES.items():
            if found := re.fullmatch(pattern, path):
                if found.groups() and found[1] not in hub.repositories:
                    return self._reply(404, {}, {"X-Error-Code": "RepoNotFound"})
                return self._reply(*route(self, body, *found.groups()))
        return self._reply(404, {})

    do_HEAD = do_POST = do_PUT = do_GET

    def _create(self, body):
        asked = json.loads(body)
        name = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] != USER:
            return 403, {"error": "you are not of that organisation"}
        if name in self.server.repositories:
            return 409, {"error": "You already created this model repo"}
        self.server.repositories[name] = Repository(
            asked.get("visibility") == "private" or asked.get("private", False)
        )
        return 200, {"url": f"{self.server.url}/{name}"}

    def _info(self, _, name):
        held = self.server.repositories[name]
        files = [{"rfilename": each} for each in held.files]
        return 200, {"id": name, "sha": held.commit, "private": held.private, "siblings": files}

    def _download(self, _, name, file):
        held = self.server.repositories[name]
        etag = hashlib.sha1(held.files[file]).hexdigest()
        return 200, held.files[file], {"X-Repo-Commit": held.commit, "ETag": etag}

    def _modes(self, body, _):
        modes = {each["path"]: each["path"].endswith(".safetensors") for each in json.loads(body)["files"]}
        return 200, {
            "files": [
                {"path": path, "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
                for path, is_large in modes.items()
            ]
        }

    def _batch(self, body, _):
        upload = {"actions": {"upload": {"href": f"{self.server.url}/storage/"}}}
        return 200, {"objects": [each | upload for each in json.loads(body)["objects"]]}

    def _commit(self, body, name):
        held = self.server.repositories[name]
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            match line["key"]:
                case "header" if value.get("parentCommit", held.commit) != held.commit:
                    return 412, {"error": "A commit has happened since"}
                case "file":
                    held.files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile":
                    held.files[value["path"]] = self.server.stored[value["oid"]]
                case "deletedFile":
                    del held.files[value["path"]]
        return 200, {"commitUrl": f"{self.server.url}/{name}/commit/{held.commit}", "commitOid": held.commit}

    ROUTES = {  # noqa: RUF012
        "/api/whoami-v2": lambda self, _: (200, {"name": USER}),
        "/api/validate-yaml": lambda self, _: (200, {}),
        "/api/repos/create": _create,
        f"/api/models/{_REPO}": _info,
        f"/api/models/{_REPO}/preupload/main": _modes,
        f"/api/models/{_REPO}/commit/main": _commit,
        rf"/{_REPO}\.git/info/lfs/objects/batch": _batch,
        f"/{_REPO}/resolve/[^/]+/(.+)": _download,
    }

    def _reply(self, status, content, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body),
            "Content-Type": "application/json",
            **(headers or {}),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        """Standard error is the product's."""


@contextmanager
def serving_hub():
    """Yields the server. Its `failure(path)` may give a status to answer with."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.url, hub.failure = f"http://127.0.0.1:{hub.server_port}", lambda path: None
        hub.repositories, hub.stored, hub.received = {}, {}, []
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            hub.shutdown()
