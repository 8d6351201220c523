"""Records what a release stores. Usage: python -m tests.released.record COMMIT"""

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save_file

import pulse_p2p
from pulse_p2p.records.address import Contact
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.releases import RECORDED, unpack

LOOPBACK = "127.0.0.1:0"


def record(out):
    """Runs under the release."""
    torch.manual_seed(0)
    weights, versions = {"matrix": torch.randn(48, 32).bfloat16(), "bias": torch.randn(32).bfloat16()}, []
    options = {
        "merge": False,
        "name": "trainer",
        "dtype": torch.bfloat16,
        "quantize": "int8",
        "about": "Sums",
    }
    with (
        pulse_p2p.Publisher(out / "trainer", LOOPBACK, **options) as publisher,
        pulse_p2p.Follower(publisher.invite, out / "volunteer", LOOPBACK, name="volunteer") as follower,
    ):
        for step in (10, 20, 30):
            weights["matrix"].view(-1)[torch.randint(48 * 32, [20])] += 0.25
            versions.append({name: tensor.clone() for name, tensor in weights.items()})
            follower.wait(publisher.publish(weights, step).result(), 60)
        publisher.approve(Contact.parse(follower.addresses[0]).id)
        publisher.ban(Contact.parse(publisher.addresses[0]).id)
        follower.export(out / "export")
        (out / "export" / "model.safetensors").rename(out / "served-3.safetensors")
        shutil.rmtree(out / "export")
        (out / "invite").write_text(publisher.invite + "\n")
    for version in (2, 3):
        save_file(versions[version - 1], out / f"version-{version}.safetensors")
    (out / "2-to-3.patch").write_bytes(pulse_p2p.diff(*versions[1:]))


def record_rollouts(out):
    """Runs under the release. The second has settings that are signed only where they are given."""
    model, shaped = tiny_model(layers=1, width=16).bfloat16(), {"logit_bias": {70: 2.0}, "cache_salt": "salt"}
    shaped |= {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "stop": "never", "min_tokens": 3}
    shaped |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1}
    with (
        tempfile.TemporaryDirectory() as homes,
        pulse_p2p.Publisher(f"{homes}/trainer", LOOPBACK, files=tiny_tokenizer()) as publisher,
    ):
        publisher.publish(model, 1).result()
        serve = [sys.executable, "-m", "pulse_p2p", "serve", publisher.invite, "--device", "cpu"]
        with subprocess.Popen([*serve, "--home", f"{homes}/volunteer", "--listen", LOOPBACK]) as volunteer:
            try:
                rollouts = [
                    publisher.generate("Hello", max_tokens=12, seed=1, timeout=300, **settings)[0]
                    for settings in ({}, shaped)
                ]
            finally:
                volunteer.terminate()
    model.save_pretrained(out / "model")
    (out / "rollouts.json").write_text(json.dumps([asdict(rollout) for rollout in rollouts]) + "\n")


if __name__ == "__main__":
    folder = RECORDED / sys.argv[1]
    if "--inside" in sys.argv:
        record(folder)
        record_rollouts(folder)
    else:
        folder.mkdir()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                prefix = unpack(sys.argv[1], Path(scratch) / "code")
                subprocess.run(
                    [*prefix, sys.executable, "-m", __spec__.name, sys.argv[1], "--inside"], check=True
                )
        except BaseException:
            shutil.rmtree(folder)
            raise
