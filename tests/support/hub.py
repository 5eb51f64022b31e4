"""The Hugging Face Hub on loopback, with one repository: `datasets/owner/name`.

It answers as huggingface_hub's source expects. Large files are redirected to signed links on a
second server, and small text files to an address on the Hub that names the commit.
"""

import hashlib
import json
import re
from contextlib import contextmanager
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.support.servers import _serving

REPOSITORY = "datasets/owner/name"
ROOT = f"hf://{REPOSITORY}"
_NO_ENTRY = 404, {"X-Error-Code": "EntryNotFound"}, b""


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class Hub:
    def __init__(self):
        self.files = {}
        self.token = None
        """If this is set, the repository is private."""
        self.signature = 0
        """Raising this makes every link expire."""
        self.redirects = True
        """A mirror may serve every file at its first address."""
        self.served_ranges = []
        """(start, stop) of all the contents that were sent."""
        self.tokens_seen_by_cdn = set()
        self.front = self.cdn = None
        self._blobs = {}

    @property
    def bytes_served(self):
        return sum(stop - start for start, stop in self.served_ranges)

    def forget_requests(self):
        for each in (self.served_ranges, self.front.requests, self.cdn.requests):
            each.clear()

    def answer_at_front(self, method, target, headers, body):
        address = urlsplit(target)
        path = unquote(address.path)
        is_allowed = not self.token or headers.get("Authorization") == f"Bearer {self.token}"
        if REPOSITORY not in path or not is_allowed:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if found := re.fullmatch(rf"/api/{REPOSITORY}/tree/main/?(.*)", path):
            is_recursive = parse_qs(address.query).get("recursive", [""])[0].lower() == "true"
            return self._tree(found[1], is_recursive)
        if found := re.fullmatch(rf"/{REPOSITORY}/resolve/main/(.*)", path):
            return self._resolve(found[1], method, headers)
        if found := re.fullmatch(rf"/api/resolve-cache/{REPOSITORY}/(\w+)/.*", path):
            return self._contents(self._blobs[found[1]], method, headers)
        if path in (f"/api/{REPOSITORY}", f"/api/{REPOSITORY}/revision/main"):
            return 200, {}, json.dumps({"id": "owner/name"}).encode()
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""

    def answer_at_cdn(self, method, target, headers, body):
        self.tokens_seen_by_cdn.add(headers.get("Authorization"))
        blob, _, signature = target[1:].partition("?Signature=")
        if signature != str(self.signature):
            return 403, {}, b""
        return self._contents(self._blobs[blob], method, headers)

    def _resolve(self, name, method, headers):
        if name not in self.files:
            return _NO_ENTRY
        data = self.files[name]
        blob = _hash(data)
        self._blobs[blob] = data
        if not self.redirects:
            return self._contents(data, method, headers)
        if name.endswith(".csv"):
            return 307, {"Location": f"/api/resolve-cache/{REPOSITORY}/{blob}/{quote(name)}"}, b""
        facts = {"X-Linked-ETag": f'"{blob}"', "X-Linked-Size": len(data), "X-Repo-Commit": blob}
        return 302, facts | {"Location": f"{self.cdn.url}/{blob}?Signature={self.signature}"}, b""

    def _contents(self, data, method, headers):
        facts = {}
        if headers["Host"] in self.front.url:
            facts = {"ETag": f'"{_hash(data)}"', "X-Repo-Commit": _hash(data)}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", ""))
        start, stop = (
            (int(asked[1]), min(int(asked[2]) + 1, len(data))) if asked else (0, len(data))
        )
        if method == "GET":
            self.served_ranges.append((start, stop))
        if not asked:
            return 200, facts, data
        facts["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return 206, facts, data[start:stop]

    def _tree(self, folder, is_recursive):
        prefix = f"{folder}/" if folder else ""
        entries = {}
        for name, data in self.files.items():
            parts = name.removeprefix(prefix).split("/") if name.startswith(prefix) else []
            for depth in range(1, len(parts) + 1)[: None if is_recursive else 1]:
                path = prefix + "/".join(parts[:depth])
                kind = "file" if path == name else "directory"
                entries[path] = {"type": kind, "path": path, "size": len(data), "oid": _hash(data)}
        return (200, {}, json.dumps(list(entries.values())).encode()) if entries else _NO_ENTRY


@contextmanager
def hub_server(monkeypatch):
    """Start a `Hub`, and point raypipe and huggingface_hub at it and at nothing else."""
    from huggingface_hub import constants, file_download

    hub = Hub()
    with _serving(hub.answer_at_front) as hub.front, _serving(hub.answer_at_cdn) as hub.cdn:
        settings = {"ENDPOINT": hub.front.url, "TOKEN": "hf_test", "HUB_DISABLE_TELEMETRY": "1"}
        for name, value in settings.items():
            monkeypatch.setenv(f"HF_{name}", value)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        template = hub.front.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # Older versions keep a copy in the second.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", hub.front.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub
