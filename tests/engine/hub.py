"""A mock of the Hugging Face hub. It replaces the client's HTTP transport, so no test opens a socket."""

import hashlib
from contextlib import contextmanager
from unittest import mock

import httpx2
import huggingface_hub
from huggingface_hub.utils import _http


@contextmanager
def mock_hub(repositories, cache_directory):
    """Serve `repositories`, which maps `owner/name/resolve/revision` to directories. Yield the requested URL paths."""
    requested_paths = []

    def handle_request(request):
        requested_paths.append(request.url.path)
        repository, _, name = request.url.path[1:].rpartition("/")
        if repository not in repositories:
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        data = (repositories[repository] / name).read_bytes()
        digest = hashlib.sha256(data).hexdigest()
        headers = {"X-Repo-Commit": digest[:40], "ETag": digest, "Content-Length": str(len(data))}
        return httpx2.Response(200, headers=headers, content=b"" if request.method == "HEAD" else data)

    original_factory = _http._GLOBAL_CLIENT_FACTORY
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(handle_request)))
    try:
        with mock.patch.multiple(huggingface_hub.constants, HF_HUB_CACHE=str(cache_directory), HF_HUB_OFFLINE=False):
            yield requested_paths
    finally:
        huggingface_hub.set_client_factory(original_factory)
