"""A real S3 server on loopback, and a link to it that delays, throttles, cuts and counts."""

import asyncio
import json
import math
import os
import re
import shutil
import socket
import ssl
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from pulse_p2p.net.loop import Background

KEY, SECRET, BUCKET = "MADEUPKEYID", "made-up-secret-for-tests", "runs"
_INSTALLED = Path(__file__).parents[2] / "build" / "weed" / "bin" / "weed"
_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) \S+ HTTP/1\.1\r\n")
_FULL = b"HTTP/1.1 507 Insufficient Storage\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


def credentials(port: int, scheme: str = "http") -> dict[str, str]:
    """With these, the client never looks for a cloud's own."""
    return {
        "AWS_ENDPOINT_URL": f"{scheme}://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
    }


@contextmanager
def seaweed() -> Iterator[int]:
    """SeaweedFS, from $WEED or the PATH, with one bucket that anyone may read. Yields its S3 port."""
    if not (weed := shutil.which(os.environ.get("WEED", "weed")) or shutil.which(_INSTALLED)):
        raise SystemExit("This needs SeaweedFS. scripts/check-mirror.sh installs it into build/weed.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        own = {"name": "own", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        identities = [
            own | {"actions": ["Admin", "Read", "List", "Write"]},
            {"name": "anonymous", "actions": ["Read"]},
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        names = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        ]
        ports = dict(zip(names, _free_ports(len(names)), strict=True))
        flags = {
            **ports,
            **dict.fromkeys(["ip", "ip.bind", "s3.ip.bind"], "127.0.0.1"),
            "master.telemetry": "false",
            "dir": folder,
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": folder / "s3.sock",
            "filer.localSocket": folder / "filer.sock",
            "master.electionTimeout": "1s",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
            "volume.minFreeSpace": "1GiB",
        }
        command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        log = stack.enter_context((folder / "log").open("wb"))
        server = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
        stack.callback(server.kill)
        _make_bucket(ports["s3.port"], ports["filer.port"], folder / "log")
        yield ports["s3.port"]


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def _make_bucket(s3: int, filer: int, log: Path) -> None:
    """To SeaweedFS, a bucket is a folder."""
    import httpx2
    import obstore
    from obstore.exceptions import BaseError
    from obstore.store import S3Store

    store = S3Store(
        BUCKET,
        endpoint=f"http://127.0.0.1:{s3}",
        access_key_id=KEY,
        secret_access_key=SECRET,
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        with suppress(httpx2.HTTPError, BaseError, OSError):
            httpx2.post(f"http://127.0.0.1:{filer}/buckets/{BUCKET}/", trust_env=False, verify=False)
            for number in range(3):  # its first writes can take many seconds
                obstore.put(store, f"ready-{time.time()}-{number}", bytes(1 << 16), mode="create")
            return
        time.sleep(0.5)
    raise SystemExit(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")


class Link(AbstractContextManager["Link"]):
    """Passes TCP on to a port. All its connections share one rate in each direction."""

    def __init__(
        self, to: int, *, round_trip: float = 0.0, rate: float = math.inf, tls: ssl.SSLContext | None = None
    ) -> None:
        self.round_trip, self.rate = round_trip, rate
        self.is_down = self.is_silent = self.is_full = False
        self.cuts_after = math.inf  # bytes, either way, on one connection
        self.requests = Counter[str]()
        self.up = self.down = self.cuts = self.tunnels = 0
        self._to, self._free_at = to, {True: 0.0, False: 0.0}
        self._loop = Background("link")
        self._server = self._loop.submit(asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls)).result()
        self.port: int = self._server.sockets[0].getsockname()[1]

    def __exit__(self, *_: object) -> None:
        async def stop() -> None:
            self._server.close()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

        self._loop.submit(stop()).result()
        self._loop.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writers = [writer]
        try:
            await asyncio.sleep(self.round_trip)  # TCP's handshake
            theirs, onward = await asyncio.open_connection("127.0.0.1", self._to)
            writers.append(onward)
            async with asyncio.TaskGroup() as tasks:
                for source, target, is_up in ((reader, onward, True), (theirs, writer, False)):
                    queue = asyncio.Queue[tuple[float, bytes]]()
                    tasks.create_task(self._read(source, queue, is_up, writer))
                    tasks.create_task(self._write(queue, target))
        except* (OSError, asyncio.CancelledError):
            pass
        finally:
            for each in writers:
                each.transport.abort()

    async def _read(
        self,
        source: asyncio.StreamReader,
        queue: asyncio.Queue[tuple[float, bytes]],
        is_up: bool,
        client: asyncio.StreamWriter,
    ) -> None:
        passed = 0
        while data := await source.read(1 << 16):
            passed += len(data)
            if self.is_down or passed > self.cuts_after:
                self.cuts += 1
                raise ConnectionResetError
            if is_up and data.startswith(b"CONNECT "):  # as a company's proxy, but always to its own port
                self.tunnels += 1
                client.write(b"HTTP/1.1 200 OK\r\n\r\n")
                continue
            if request := is_up and _REQUEST.match(data):
                self.requests[request[1].decode()] += 1
                if self.is_full and request[1] == b"PUT":
                    client.write(_FULL)
                    await asyncio.sleep(0.1)
                    raise ConnectionResetError
            if self.is_silent:
                continue
            self.up, self.down = self.up + len(data) * is_up, self.down + len(data) * (not is_up)
            now = time.monotonic()
            self._free_at[is_up] = sent_at = max(self._free_at[is_up], now) + len(data) / self.rate
            queue.put_nowait((sent_at + self.round_trip / 2, data))
            await asyncio.sleep(max(sent_at - now - 0.05, 0))  # a router's queue
        queue.put_nowait((0.0, b""))

    async def _write(self, queue: asyncio.Queue[tuple[float, bytes]], target: asyncio.StreamWriter) -> None:
        while (entry := await queue.get())[1]:
            await asyncio.sleep(entry[0] - time.monotonic())
            target.write(entry[1])
            await target.drain()
        await asyncio.sleep(0.1)
        raise ConnectionResetError
