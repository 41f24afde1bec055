"""A Hub on loopback, with as much of the protocol as the real client uses to upload and download a model."""

import base64
import hashlib
import json
import re
import secrets
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

LFS_FROM = 10_000
LICENSES = ["apache-2.0", "mit", "other"]
REPO = r"([\w.-]+/[\w.-]+?)"


class Refusal(Exception):
    """Its arguments are an HTTP status and the Hub's error code, then any more of the body, and any headers."""


@dataclass
class Commit:
    files: dict
    message: str = ""
    oid: str = field(default_factory=lambda: secrets.token_hex(20))


@dataclass
class Repo:
    private: bool
    branches: dict = field(default_factory=lambda: {"main": [Commit({".gitattributes": b"*.onnx filter=lfs\n"})]})


def oid_of(content):
    if len(content) >= LFS_FROM:
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Hub:
    """Give a client `environment`, then look at `files` and `commits`."""

    def __init__(self, url, home):
        self.url, self.token = url, f"hf_{secrets.token_hex(12)}"
        self.environment = {"HF_ENDPOINT": url, "HF_TOKEN": self.token, "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"}
        self.role = "write"  # the token's
        self.repos, self.blobs = {}, {}
        self.downloads = set()  # the names of the files that were read
        self.requests = []  # the name of each one's handler
        self.before, self.after = {}, {}  # by handler, functions to call once each; they may raise a Refusal

    def files(self, repo_id, revision="main"):
        return self._at(repo_id, revision).files

    def commits(self, repo_id, branch="main"):
        """Without the one that a new repository starts with."""
        return self.repos[repo_id].branches[branch][1:] if repo_id in self.repos else []

    def add(self, repo_id, files):
        """Commit as another user would."""
        history = self.repos.setdefault(repo_id, Repo(private=False)).branches["main"]
        history.append(Commit(history[-1].files | files))

    def answer(self, method, path, authorization, body):
        for route, handler in ROUTES.items():
            if match := re.fullmatch(route, f"{method} {path}"):
                name = handler.__name__.lstrip("_")
                self.requests.append(name)
                if name not in ("store", "validate") and authorization != f"Bearer {self.token}":
                    raise Refusal(401, "Unauthorized")
                (self.before.get(name) or [lambda: None]).pop(0)()
                result = handler(self, body, *map(unquote, match.groups("main")))
                (self.after.get(name) or [lambda: None]).pop(0)()
                return result if isinstance(result, tuple) else (json.dumps(result).encode(), {})
        raise Refusal(404, "NotFound")

    def _at(self, repo_id, revision):
        if repo_id not in self.repos:
            raise Refusal(404, "RepoNotFound")
        branches = self.repos[repo_id].branches
        known = {commit.oid: commit for history in branches.values() for commit in history}
        known |= {name: history[-1] for name, history in branches.items()}
        if revision not in known:
            raise Refusal(404, "RevisionNotFound")
        return known[revision]

    def _whoami(self, body):
        return {"type": "user", "name": "owner", "auth": {"accessToken": {"role": self.role}}}

    def _create(self, body):
        asked = json.loads(body)
        repo_id = f"{asked['organization']}/{asked['name']}"
        if repo_id in self.repos:
            raise Refusal(409, "Exists", {"url": f"{self.url}/{repo_id}"})
        self.repos[repo_id] = Repo(private=asked.get("visibility") == "private")
        return {"url": f"{self.url}/{repo_id}"}

    def _branch(self, body, repo_id, name):
        self.repos[repo_id].branches.setdefault(name, list(self.repos[repo_id].branches["main"]))
        return {}

    def _validate(self, body):
        card = yaml.safe_load(json.loads(body)["content"].split("---\n")[1])
        if card.get("license", "other") not in LICENSES:
            raise Refusal(400, "BadCard", {"errors": [{"message": f'"license" must be one of {LICENSES}'}]})
        return {}

    def _entries(self, repo_id, revision):
        for name, content in self.files(repo_id, revision).items():
            size, oid = len(content), oid_of(content)
            lfs = {"size": size, "sha256": oid, "oid": oid, "pointerSize": 130} if size >= LFS_FROM else None
            yield name, {"size": size, "lfs": lfs}, oid[:40]

    def _info(self, body, repo_id, revision):
        commit = self._at(repo_id, revision)
        siblings = [{"rfilename": name, "blobId": oid} | more for name, more, oid in self._entries(repo_id, revision)]
        card = yaml.safe_load(commit.files.get("README.md", b"---\n").decode().split("---\n")[1])
        private = self.repos[repo_id].private
        return {"id": repo_id, "sha": commit.oid, "private": private, "siblings": siblings, "cardData": card}

    def _tree(self, body, repo_id, revision):
        return [
            {"type": "file", "path": name, "oid": oid} | more for name, more, oid in self._entries(repo_id, revision)
        ]

    def _preupload(self, body, repo_id, revision):
        held, asked = self.files(repo_id, revision), json.loads(body)
        ignored = asked.get("gitIgnore", held.get(".gitignore", b"").decode()).split()
        return {
            "files": [
                {
                    "path": file["path"],
                    "uploadMode": "lfs" if file["size"] >= LFS_FROM else "regular",
                    "shouldIgnore": file["path"] in ignored,
                    "oid": oid_of(held[file["path"]]) if file["path"] in held else None,
                }
                for file in asked["files"]
            ]
        }

    def _batch(self, body, repo_id):
        objects = json.loads(body)["objects"]
        for blob in objects:
            if blob["oid"] not in self.blobs:
                blob["actions"] = {"upload": {"href": f"{self.url}/lfs/{blob['oid']}?signature=signed-secret"}}
        return {"objects": objects}

    def _store(self, body, oid):
        if hashlib.sha256(body).hexdigest() != oid:
            raise Refusal(400, "BadDigest")
        self.blobs[oid] = body
        return {}

    def _commit(self, body, repo_id, branch):
        head = self._at(repo_id, branch)
        header, *lines = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", head.oid) != head.oid:
            raise Refusal(412, "ParentMoved")
        commit = Commit(dict(head.files), header["value"]["summary"])
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del commit.files[value["path"]]
            else:
                stored = self.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                commit.files[value["path"]] = stored
        self.repos[repo_id].branches[branch].append(commit)
        return {"commitUrl": f"{self.url}/{repo_id}/commit/{commit.oid}", "commitOid": commit.oid}

    def _download(self, body, repo_id, revision, name):
        commit = self._at(repo_id, revision)
        if name not in commit.files:
            raise Refusal(404, "EntryNotFound")
        self.downloads.add(name)
        return commit.files[name], {"ETag": f'"{oid_of(commit.files[name])}"', "X-Repo-Commit": commit.oid}


ROUTES = {
    "GET /api/whoami-v2": Hub._whoami,
    "POST /api/repos/create": Hub._create,
    "POST /api/validate-yaml": Hub._validate,
    f"GET /api/models/{REPO}(?:/revision/([^/]+))?": Hub._info,
    f"GET /api/models/{REPO}/tree/([^/]+)": Hub._tree,
    f"POST /api/models/{REPO}/branch/([^/]+)": Hub._branch,
    f"POST /api/models/{REPO}/preupload/([^/]+)": Hub._preupload,
    f"POST /api/models/{REPO}/commit/([^/]+)": Hub._commit,
    rf"POST /{REPO}\.git/info/lfs/objects/batch": Hub._batch,
    r"PUT /lfs/(\w+)": Hub._store,
    f"(?:GET|HEAD) /{REPO}/resolve/([^/]+)/(.+)": Hub._download,
}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body, status = self.rfile.read(int(self.headers.get("Content-Length", 0))), 200
        try:
            content, headers = self.server.hub.answer(
                self.command, urlsplit(self.path).path, self.headers["Authorization"], body
            )
        except Refusal as refusal:
            status, code, more, headers = (*refusal.args, {}, {})[:4]
            content, headers = json.dumps({"error": code} | more).encode(), {"X-Error-Code": code} | headers
        if status == 200 and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            status, content = 206, content[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *arguments):
        pass


@contextmanager
def hub_server(home):
    """`home` is a folder for clients' caches, which also hides any token of the user's own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = Hub(f"http://127.0.0.1:{server.server_port}", home)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
