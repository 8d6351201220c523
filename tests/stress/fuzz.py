"""Coverage-guided fuzzing of the parsers, with bounds checks on. Only our own errors may come out.

Checksums and signatures would stop nearly every input at the door, so they are made to fit. Coverage is that
of the Python code; inside the compiled kernels the fuzzer is blind.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tests import ROOT

GOLDEN = ROOT / "tests" / "golden"


def segments():
    import numpy as np

    from pulse_p2p.codec import segment

    random = np.random.default_rng(0)
    old = (random.normal(size=3000).astype(np.float32) * 0.05).view(np.uint32)
    bases = [("BF16", (old >> 16).astype(np.uint16)), ("F32", old), ("U8", old.astype(np.uint8))]
    bases.append(("Q8_BF16", old.astype(np.uint8)))
    news = [[base ^ (random.random(3000) < share) for share in (0, 0.02, 0.9)] for _, base in bases]
    seeds = [
        bytes([n]) + segment.encode(start, new, dtype)[0]
        for n, (dtype, base) in enumerate(bases)
        for new in news[n]
        for start in (base, None)
    ]

    def parse(data):
        dtype, base = bases[data[0] % len(bases) if data else 0]
        segment.apply(base.copy(), data[1:], dtype)

    return seeds, parse


def patch_files():
    import io

    from safetensors.torch import load_file

    import pulse_p2p
    from pulse_p2p.codec import patchfile
    from pulse_p2p.records import blobs, wire

    old = {name: t for name, t in load_file(GOLDEN / "old.safetensors").items() if t.numel() < 5000}
    new = {
        name: tensor.flip(0) if tensor.ndim and tensor.element_size() > 1 else tensor
        for name, tensor in old.items()
    }
    reader = patchfile.PatchReader(io.BytesIO(pulse_p2p.diff(old, new)))
    header, body = wire.pack(reader.header), io.BytesIO()
    writer = patchfile.PatchWriter(body, reader.header)
    start = body.tell()
    for each in reader.segments():
        writer.add(each)

    def parse(data):
        """Two bytes of length, the header unpacked, and the rest as it is."""
        cut = 2 + int.from_bytes(data[:2], "little")
        writer = patchfile.PatchWriter.__new__(patchfile.PatchWriter)
        writer.size, writer._out, writer._checksum = 0, io.BytesIO(), patchfile.xxhash.xxh3_128()
        writer._write(body.getvalue()[:10])
        writer.add(blobs.compress(data[2:cut])), writer._write(data[cut:]), writer.finish()
        pulse_p2p.apply(
            {name: tensor.clone() for name, tensor in old.items()}, writer._out.getvalue(), threads=1
        )

    return [len(header).to_bytes(2, "little") + header + body.getvalue()[start:]], parse


def manifests():
    from pulse_p2p.records import blobs, wire
    from pulse_p2p.records.files import unpack_files
    from pulse_p2p.records.layout import Layout
    from pulse_p2p.records.ledger import Ledger
    from pulse_p2p.records.manifest import Announcement, Table
    from pulse_p2p.records.origin import unpack_origin
    from tests.support.memory import CREDENTIALS, TRAINER, Swarm
    from tests.support.weights import Run

    swarm, run = Swarm(), Run(tensors=2, size=100)
    for _ in range(2):
        swarm.publish(run.step(), files={"config.json": b"{}"})
    info = swarm.trainer.author.last
    manifest, blob = info.manifest, lambda ref: info.blobs[ref.hash]

    coded = info.layout.with_codes({"layers.0.weight"})

    def signed(body):
        raw = wire.pack((1, CREDENTIALS, TRAINER.sign("manifest", body)))
        Ledger(CREDENTIALS.swarm).add(Announcement.verify(raw, CREDENTIALS.swarm))

    parsers = [
        (info.announcement.raw, lambda data: Announcement.verify(data, CREDENTIALS.swarm)),
        (wire.pack(manifest), signed),
        (wire.pack(info.layout), lambda data: Layout.from_blob(blobs.compress(data)).nbytes),
        (wire.pack(coded), lambda data: Layout.from_blob(blobs.compress(data)).served.nbytes),
        (blob(manifest.table), lambda data: Table.from_blob(data, manifest, info.layout)),
        (blobs.decompress(blob(manifest.files), 999), lambda data: unpack_files(blobs.compress(data))),
        (blob(manifest.origin), unpack_origin),
    ]
    seeds = [bytes([n]) + seed for n, (seed, _) in enumerate(parsers)]
    return seeds, lambda data: parsers[data[0] % len(parsers)][1](data[1:]) if data else None


def frames():
    """A run of them goes into a real core, which is then polled."""
    from random import Random

    from pulse_p2p.records.address import Contact, Endpoint
    from pulse_p2p.swarm import messages
    from pulse_p2p.swarm.commands import Holdings
    from pulse_p2p.swarm.core import Core
    from pulse_p2p.swarm.mesh.whereabouts import Route, Whereabouts
    from tests.support.memory import CREDENTIALS, started
    from tests.support.weights import Run

    swarm, sent = started(run := Run(tensors=2, size=300), "a"), []
    first = swarm.trainer.author.last
    swarm.trainer.tamper = lambda _, message: sent.append(messages.encode(message)) or message
    swarm.publish(run.step()), swarm.settle()
    others = [messages.Request(1, messages.Item(kind, 1, 0, first.layout.blocks[0].key)) for kind in range(5)]
    card = messages.Card(Contact("z" * 32, (Endpoint("192.168.1.2", 1),)), Endpoint("192.0.2.1", 1), 1)
    others += [messages.Seek(1, card, 0, 1), messages.Found(1, card), messages.Crowded()]
    sent += map(messages.encode, [*others, messages.Cancel(1), messages.Refuse(1), messages.Ack((5,))])

    def parse(data):
        core = Core(CREDENTIALS.swarm, swarm.tuning, Random(0), is_trainer=False)
        core.introductions.here = Whereabouts(Contact("y" * 32, ()), (), 1)
        core.hold(first, (), Holdings(0, True), 0.0)
        for peer in ("peer", "other"):
            core.connected(peer, False, 0.0, Route(card.udp, card.udp, False))
        for number, frame in enumerate(data.split(b"<|>")[:20]):
            if message := messages.decode(frame):
                core.received("peer", message, number)
            core.poll(number)

    return [b"<|>".join(sent), *sent], parse


def rollouts():
    from pulse_p2p.records import work
    from pulse_p2p.rollouts import protocol as kinds
    from pulse_p2p.rollouts.trainer.scheduling import checks

    sampling = work.Sampling(4, end_tokens=(2,), stop=("a",), top_logprobs=1, prompt_logprobs=1)
    rows = [work.Row((1, 2), 3, sampling, 1)]
    scores = work.PromptScores(work.scored([1], [-1.0], work.RANKED), work.scored([1], [-1.0]))
    part = work.Part.of(0, [1, 2], [-1.0, -2.0], [[(1, -1.0)]] * 2, last=True, prompt=scores)

    def parse(data):
        message = kinds.MESSAGES.decode(data)
        for each in message.parts if isinstance(message, kinds.Results) else ():
            checks.check(each, rows[0], 10, 0)
            assert each.alternatives and each.prompt.alternatives
        if isinstance(message, kinds.Task):
            assert message.rows()

    messages = [
        kinds.Task.of(1, 1, rows, 0.5, spans=True),
        kinds.Results((1,), (part,), (bytes(64),)),
        kinds.Ready(1, 2),
        kinds.Ended(1, "no"),
        kinds.HandedBack(1, (0,)),
        kinds.PromptExperts(1, 0, 2, b"ab"),
        kinds.Withdraw(1, (0,)),
        kinds.Notice(1, "no"),
    ]
    return [*map(kinds.MESSAGES.encode, messages)], parse


def statements():
    """What a trainer signs for monitors, and what they keep, as far as the page's JSON and the terminal."""
    import json

    from pulse_p2p.cli.overview import overview
    from pulse_p2p.monitoring.remembered import Remembered
    from pulse_p2p.monitoring.swarm_view import SwarmView
    from pulse_p2p.records import wire
    from pulse_p2p.records.account import Account, Period, Total
    from tests.support.memory import CREDENTIALS
    from tests.support.scene import Scene

    scene = Scene()
    account = Account(1, 0.0, (Period(1, 5000, 2, 30, 1),), (Total("id", "name", 3, 1, 5, "why"),), 1)

    def parse(data):
        view = SwarmView()
        if data[:1] == b"a":
            view.run.read(wire.unpack(Account, data[1:]))
        else:
            view.recall(wire.unpack(Remembered, data, format=1), CREDENTIALS.swarm)
        json.dumps(state := view.state(scene.now), allow_nan=False)
        overview(state, 80)

    return [b"a" + wire.pack(account), wire.pack(scene.view.remembered(scene.now))], parse


def invites():
    from pulse_p2p.records import invite, wire
    from pulse_p2p.records.address import Contact, Endpoint

    contact = Contact("12D3KooW" + "a" * 44, (Endpoint("::1", 5), Endpoint("example.org", 6)))
    sample = invite.Invite(bytes(32), bytes(16), (contact,))

    def parse(data):
        text = data.decode(errors="replace") if data[:1] == b"p" else "pulse1-" + invite._spell(data)
        assert all(each.addresses is not None for each in invite.Invite.parse(text).contacts)

    return [sample.encode().encode(), wire.pack(sample)], parse


TARGETS = {
    target.__name__: target
    for target in (segments, patch_files, manifests, frames, rollouts, statements, invites)
}


def fuzz(name, seconds, corpus):
    import atheris

    kernels = [f"pulse_p2p.codec.{path.stem}" for path in Path("pulse_p2p/codec").glob("*.py")]
    with atheris.instrument_imports(include=["pulse_p2p"], exclude=kernels):
        import pulse_p2p.records.invite
        import pulse_p2p.records.work
        import pulse_p2p.rollouts.protocol
        import pulse_p2p.swarm.core
        from pulse_p2p.errors import PulseError

        seeds, parse = TARGETS[name]()
    # Numba cannot compile instrumented code, so of the codec only the plain functions are followed.
    for module in ("segment", "planes", "patchfile", "classes", "grid"):
        for value in vars(getattr(pulse_p2p.codec, module, sys)).values():
            for function in vars(value).values() if isinstance(value, type) else [value]:
                if type(function) is type(fuzz) and function.__module__ == f"pulse_p2p.codec.{module}":
                    atheris.instrument_func(function)

    def one(data):
        with suppress(PulseError):
            parse(data)

    for number, seed in enumerate(seeds):
        one(seed)  # compiles the kernels before the clock starts
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup(
        ["fuzz", corpus, f"-max_total_time={seconds}", "-seed=1", "-artifact_prefix=build/fuzz-"], one
    )
    atheris.Fuzz()


def report(seconds=120):
    def run(name):
        with tempfile.TemporaryDirectory() as corpus:
            command = [sys.executable, "-m", __name__, name, str(seconds), corpus]
            return subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")

    Path("build").mkdir(exist_ok=True)
    environment = os.environ | {
        "NUMBA_BOUNDSCHECK": "1",
        "NUMBA_CACHE_DIR": str(Path("build/checked-kernels").absolute()),
    }
    print("| parser | inputs | edges covered | other errors |\n|---|---|---|---|")
    failed = False
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, done in zip(TARGETS, pool.map(run, TARGETS), strict=True):
            runs, edges = (re.findall(r"#(\d+)\s+\w+\s+cov: (\d+)", done.stderr) or [(0, 0)])[-1]
            print(
                f"| {name.replace('_', ' ')} | {int(runs):,} | {edges} | {int(done.returncode != 0)} |",
                flush=True,
            )
            if done.returncode:
                failed = True
                print(done.stdout[-2000:], done.stderr[-1000:], file=sys.stderr)
    raise SystemExit(failed)


if __name__ == "__main__":
    fuzz(*sys.argv[1:])
