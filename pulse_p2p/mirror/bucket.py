"""Whole objects in S3, GCS, a folder or on a web server. Only this module imports obstore."""

import asyncio
import fcntl
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import obstore
from obstore import exceptions
from obstore.store import HTTPStore, LocalStore, from_url

from pulse_p2p.errors import InputError, Malformed, NetworkError
from pulse_p2p.limits import KIB
from pulse_p2p.net.throttle import Throttle
from pulse_p2p.text import plain, size

_SLICE_BYTES = 64 * KIB  # of a limited link at a time, so that neighbours get their turns
_SILENT_SECONDS, _LISTING_SECONDS = 15.0, 120.0
_FIRST_RATE, _LEAST_RATE = 100_000, 3000  # bytes a second, below which an upload counts as stalled
_LOCK = "pulse-lock"
_ENDPOINTS = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
_ENDPOINT = r"https?://([\w.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[\w./~%-]*)?"
_IN_HEADERS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
)
_REFUSALS = {
    r"(Permission denied|Read-only file system)(: | \(os error)": "access is denied; check the permissions",
    "Not a directory|File exists": "a file is in the way; name a folder",
}
_CAUSES = {
    "/api/token|computeMetadata": "there are no credentials in the environment",
    "redirect without LOCATION": "it is in another region; set AWS_REGION",
    "UnknownIssuer": "its certificate is from an unknown authority; name that in SSL_CERT_FILE",
    "InvalidCertificate": "its certificate has expired, or is for another host",
    "Tunnel|ProxyAuthRequired|unsupported scheme": "the proxy refuses the request; check HTTPS_PROXY",
    "dns error": "its host name, or the proxy's, is not found",
    "Connection refused": "the connection is refused",
    "Connection reset|UnexpectedEof|IncompleteMessage|Broken pipe": "the connection is cut",
    "timed out": "it does not answer",
    "No space left on device|Disk quota exceeded": "its disk is full",
}


class BucketError(NetworkError):
    """Its words are the cause alone, for a sentence that names the mirror."""


class Denied(BucketError):
    """The credentials are wrong, or lack a permission."""


class Absent(BucketError):
    """There is no such object."""


class Changed(BucketError):
    """The object is no longer the one that was to be replaced."""


@dataclass(frozen=True)
class Stamp:
    """Tells one state of an object from the next."""

    tag: str | None
    version: str | None


class Bucket:
    """Each call tries once."""

    def __init__(self, url: str, *, writes: bool = False) -> None:
        self.url, self._writes, self.throttle = plain(url, 200), writes, Throttle(None)
        self.received = self.sent = 0
        self._slowest: float = _FIRST_RATE
        self._address, parts = url, urlsplit(url)
        self._folder = Path(unquote(parts.path)) if parts.scheme == "file" else None
        if parts.scheme == "s3":
            _check_environment()

    async def get(self, name: str, limit: int, unless: Stamp | None = None) -> tuple[bytes, Stamp] | None:
        """None if it still has that stamp."""
        options: Any = {"if_none_match": unless.tag} if unless and unless.tag else {}
        with _plainly(name):
            try:
                async with asyncio.timeout(_SILENT_SECONDS):
                    result = await obstore.get_async(self._store, name, options=options)
            except exceptions.NotModifiedError:
                return None
            meta, parts, count = result.meta, list[bytes](), 0
            stream = result.stream(1 if self._folder is None else 16 * _SLICE_BYTES)
            while True:
                if max(meta["size"], count) > limit:
                    raise Malformed(f"{name} is larger than {size(limit)}")
                async with asyncio.timeout(_SILENT_SECONDS):
                    if (part := await anext(stream, None)) is None:
                        return b"".join(parts), Stamp(meta["e_tag"], meta["version"])
                parts.append(part)
                count, self.received = count + len(part), self.received + len(part)
                await self._pay(len(part))

    async def put(self, name: str, data: bytes) -> None:
        await self._pay(len(data))
        with _plainly(name):
            await self._put(name, data)
        self.sent += len(data)

    async def replace(self, name: str, data: bytes, stamp: Stamp | None) -> Stamp:
        """Only while it has that stamp or, without one, while it does not exist."""
        await self._pay(len(data))
        with _plainly(name):
            if self._folder:
                result = await asyncio.to_thread(self._replace_file, self._folder, name, data, stamp)
            else:
                known = {"e_tag": stamp.tag, "version": stamp.version} if stamp else {}
                mode: Any = {key: value for key, value in known.items() if value} if stamp else "create"
                result = await self._put(name, data, mode=mode, attributes={"Cache-Control": "no-cache"})
        self.sent += len(data)
        return Stamp(result["e_tag"], result["version"])

    async def sizes(self, folder: str) -> dict[str, int]:
        with _plainly(folder):
            async with asyncio.timeout(_LISTING_SECONDS):
                found = await obstore.list(self._store, folder).collect_async()
        return {each["path"]: each["size"] for each in found}

    async def delete(self, names: Sequence[str]) -> None:
        with suppress(Absent), _plainly("an old object"):
            async with asyncio.timeout(_LISTING_SECONDS):
                await obstore.delete_async(self._store, list(names))

    async def _put(self, name: str, data: bytes, **options: Any) -> Any:
        """An upload shows no progress, so one that runs out of time makes the next more patient."""
        began = time.monotonic()
        try:
            async with asyncio.timeout(_SILENT_SECONDS + len(data) / self._slowest):
                result = await obstore.put_async(self._store, name, data, use_multipart=False, **options)
        except TimeoutError:
            self._slowest = max(self._slowest / 2, _LEAST_RATE)
            raise
        self._slowest = min(max(self._slowest, len(data) / (time.monotonic() - began + 1) / 4), _FIRST_RATE)
        return result

    @cached_property
    def _store(self) -> Any:
        if self._folder:
            if not (self._writes or self._folder.exists()):
                raise Absent("its folder does not exist")
            return LocalStore(self._folder, mkdir=self._writes, automatic_cleanup=True)
        # The timeouts are ours. Plain HTTP is used only where the user has written it.
        is_web = urlsplit(self._address).scheme in ("https", "http")
        named = [self._address] if is_web else [os.environ.get(name, "") for name in _ENDPOINTS]
        client: Any = {"timeout": "1d", "allow_http": any(url.startswith("http://") for url in named)}
        # `from_url` would know a cloud by its host name, and sign requests with this machine's credentials.
        make: Any = HTTPStore.from_url if is_web else from_url
        return make(self._address, client_options=client, retry_config={"max_retries": 0})

    def _replace_file(self, folder: Path, name: str, data: bytes, stamp: Stamp | None) -> Any:
        """A folder has no conditional write, so writers take turns."""
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / _LOCK).open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                found = obstore.head(self._store, name)["e_tag"] if (folder / name).exists() else None
                if found != (stamp and stamp.tag):
                    raise Changed(f"{name} has changed")
                return obstore.put(self._store, name, data, use_multipart=False)
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not do after a fork

    async def _pay(self, count: int) -> None:
        for start in range(0, count, _SLICE_BYTES):
            await self.throttle.take(min(count - start, _SLICE_BYTES))


def _check_environment() -> None:
    """The library panics on these."""
    for name in (*_IN_HEADERS, *_ENDPOINTS):
        if not re.fullmatch(r"[!-~]*", value := os.environ.get(name, "")):
            raise InputError(f"{name} has a space, a line break or another stray character. Remove it.")
        if name in _ENDPOINTS and name in os.environ and not re.fullmatch(_ENDPOINT, value):
            raise InputError(f"{name} must be like https://HOST or https://HOST:PORT. Correct or unset it.")


@contextmanager
def _plainly(name: str) -> Iterator[None]:
    """The library's words may quote a key or a proxy's password, so none but known ones are passed on."""
    try:
        yield
    except (exceptions.BaseError, OSError, ValueError) as error:
        failure = _failure(error, name)
    else:
        return
    raise failure


def _failure(error: Exception, name: str) -> BucketError:
    text = str(error)
    code = re.search(r"<Code>([A-Za-z]{1,40})</Code>", text)
    status = re.search(r"status code: ([0-9]{3})", text)
    answer = " ".join(match[1] for match in (status, code) if match)
    if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
        return Denied(f"access is denied ({answer or 403}); check the credentials and their permissions")
    if isinstance(error, exceptions.PreconditionError | exceptions.AlreadyExistsError):
        return Changed(f"{name} has changed")
    if "NoSuchBucket" in answer:
        return Denied("there is no such bucket; create it first")
    if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
        return Absent(f"{name} is missing")
    if isinstance(error, TimeoutError):
        return BucketError("it does not answer")
    for kind, causes in ((Denied, _REFUSALS), (BucketError, _CAUSES)):
        for pattern, words in causes.items():
            if re.search(pattern, text):
                return kind(words)
    return BucketError(f"it answers {answer}" if answer else "the request failed")
