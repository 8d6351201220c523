"""Each release's nodes and today's in one swarm, each way round: weights, rollouts, a seed and a monitor."""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from pulse_p2p import Publisher
from pulse_p2p.demo.process import NodeProcess
from tests.support.models import tiny_model, tiny_tokenizer, train
from tests.support.nodes import LONG, LOOPBACK, client_of, eventually
from tests.support.releases import RELEASES, unpack


def report(versions=4):
    for release in RELEASES:
        with tempfile.TemporaryDirectory() as folder:
            code = {release: unpack(release, Path(folder) / "code"), "today": []}
            for name, prefix in code.items():
                where = [*prefix, sys.executable, "-c", "import pulse_p2p; print(pulse_p2p.__file__)"]
                assert subprocess.check_output(where, text=True).startswith(folder) == (name == release)
            for trainer, others in (list(code), reversed(code)):
                _mix(Path(folder) / trainer, code[trainer], code[others], versions)
                print(f"A trainer of {trainer}, with a seed, a volunteer and a monitor of {others}:", end=" ")
                print(f"all {versions} versions have the trainer's digest, and a rollout came from each.")
            _meet_the_grid(Path(folder) / "grid", code[release])
            print(f"A volunteer of {release} stops with an error on the 8-bit grid, and serves nothing.")


def _meet_the_grid(folder, theirs):
    with Publisher(folder / "trainer", LOOPBACK, quantize="int8", files=tiny_tokenizer()) as trainer:
        trainer.publish(tiny_model()).result(LONG)
        serve = ["serve", trainer.invite, "--home", folder / "volunteer", "--listen", LOOPBACK, "--json"]
        command = [*theirs, sys.executable, "-m", "pulse_p2p", *serve]
        done = subprocess.run(command, capture_output=True, text=True, timeout=LONG)
    assert done.returncode, done
    assert "upgrade" in done.stderr.lower(), done
    assert not {json.loads(line)["event"] for line in done.stdout.splitlines()} & {"synced", "serving"}


def _mix(folder, ours, theirs, versions):
    (run := folder / "run").mkdir(parents=True)
    with ExitStack() as stack:

        def start(name, prefix, *arguments):
            where = ["--home", str(folder / name), "--listen", LOOPBACK, "--name", name]
            stack.callback((node := NodeProcess(name, [*arguments, *where], prefix=prefix)).stop)
            return node

        trainer = start("trainer", ours, "publish", str(run), "--dtype", "bf16", "--api", "0", "--no-merge")
        ready, model = trainer.wait("ready"), tiny_model()
        invite = start("seed", theirs, "seed", ready["invite"]).wait("ready")["invite"]
        volunteer = start("volunteer", theirs, "serve", invite, "--verify", "--device", "cpu")
        follower = start("follower", ours, "join", invite, "--verify")
        for version in range(1, versions + 1):
            train(model, version)
            for part in (tiny_tokenizer(), model):
                part.save_pretrained(run / f"checkpoint-{version}")
            digest = trainer.wait("published", version)["digest"]
            for node in (volunteer, follower):
                synced = node.wait("synced", version)
                assert (synced["digest"], synced["via"] == "patch") == (digest, version > 1), synced
            reply = client_of(ready["api"]).completions.create(model="", prompt="a", max_tokens=4)
            assert reply.policy_version == version

        def sees_everyone():
            status = [
                *theirs,
                sys.executable,
                "-m",
                "pulse_p2p",
                "status",
                invite,
                "--listen",
                LOOPBACK,
                "--json",
            ]
            peers = json.loads(subprocess.check_output(status))["peers"]
            return {peer["name"] for peer in peers} == {"trainer", "seed", "volunteer", "follower"}

        eventually(sees_everyone, LONG)
