"""A patch means the same bits on every machine, with any number of threads, and to a second decoder."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.torch import load_file

import pulse_p2p
from pulse_p2p.checkpoints.checkpoint import Checkpoint
from pulse_p2p.codec.patchfile import PatchReader
from pulse_p2p.codec.segment import Mode, encode
from pulse_p2p.weights.patching import rebuild
from tests import ROOT
from tests.support import forks, second_decoder
from tests.support.weights import Run, assert_same, bits

GOLDEN = ROOT / "tests" / "golden"
OLD, NEW, PATCH = GOLDEN / "old.safetensors", GOLDEN / "new.safetensors", GOLDEN / "v1.patch"


def raw(tensors):
    return {name: bits(tensor).numpy().tobytes() for name, tensor in tensors.items()}


def class_segments(patch):
    """The others go through zstd, whose output may differ between its releases."""
    return [coded for coded in PatchReader(io.BytesIO(patch)).segments() if coded[0] == Mode.CLASSES]


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_the_golden_patch_decodes_and_encodes_the_same(tmp_path, threads):
    with Checkpoint(OLD) as base, PATCH.open("rb") as patch:
        rebuild(base, patch, tmp_path, threads=threads)
    assert_same(load_file(tmp_path / "model.safetensors"), load_file(NEW))
    made = pulse_p2p.diff(load_file(OLD), load_file(NEW), threads=threads)
    assert class_segments(made) == class_segments(PATCH.read_bytes())


@pytest.mark.slow
def test_kernels_built_for_a_cpu_without_any_extensions_agree(tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    for arguments in (
        ["apply", OLD, PATCH, "-o", tmp_path / "out"],
        ["diff", OLD, NEW, "-o", tmp_path / "p"],
    ):
        command = [*forks.prefix("torch"), sys.executable, "-m", "pulse_p2p", *arguments]
        subprocess.run(command, env=environment, check=True)
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), load_file(NEW))
    assert class_segments((tmp_path / "p").read_bytes()) == class_segments(PATCH.read_bytes())


def test_the_documented_format_is_enough_for_a_second_decoder():
    decoded, modes = second_decoder.decode(PATCH.read_bytes(), raw(load_file(OLD)))
    assert decoded == raw(load_file(NEW))
    assert modes >= {("BF16", mode) for mode in Mode if mode != Mode.STEPS}  # which only codes have
    assert modes >= {("F16", Mode.CLASSES), ("F32", Mode.CLASSES)}

    run = Run(tensors=1, size=2**21 + 5000)  # two blocks
    old, new = run.weights, run.step()
    assert second_decoder.decode(pulse_p2p.diff(old, new), raw(old))[0] == raw(new)


def test_and_for_a_segment_of_codes():
    random = np.random.default_rng(0)
    old, steps = random.integers(256, size=5000, dtype=np.uint8), random.choice([1, 255, 3, 128], 40)
    (new := old.copy())[random.choice(5000, 40, replace=False)] += steps.astype(np.uint8)
    coded, _ = encode(old, new, "Q8_BF16")
    assert coded[0] == Mode.STEPS
    assert second_decoder.stepped_codes(coded[9:], old.tobytes()) == new.tobytes()
