"""One block to a segment and back."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pulse_p2p.checkpoints.tensors import TORCH_DTYPES, to_numpy
from pulse_p2p.codec import bitstream, planes, segment
from pulse_p2p.codec.change import bits_dtype, compare, compare_rounded
from pulse_p2p.codec.jit import kernel
from pulse_p2p.codec.segment import Mode
from pulse_p2p.errors import Malformed, WrongBase
from pulse_p2p.records.layout import DTYPES
from tests import ROOT
from tests.support import forks
from tests.support.weights import Run

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def rl_step(dtype, size=300_000, rate=3e-6):
    run = Run(tensors=1, size=size, rate=rate, dtype=TORCH_DTYPES[dtype])
    return [to_numpy(*weights.values()) for weights in (run.weights, run.step())]


def round_trip(old, new, dtype):
    coded, changed = segment.encode(old, new, dtype)
    block = old.copy()
    change, undo = segment.decode(block, coded, dtype)
    change.write(block)
    assert np.array_equal(block, new)
    assert segment.matches(block, coded)
    undo.write(block)
    assert np.array_equal(block, old)
    assert changed == np.count_nonzero(old != new)
    return coded


@seeded
@given(
    dtype=st.sampled_from(["BF16", "BF16", "F16", "F32", "U8", "I16", "I64"]),
    count=st.integers(1, 3000) | st.sampled_from([63, 64, 65, 255, 256, 257, 8192]),
    share=st.sampled_from([0, 0.001, 0.05, 0.5, 0.95, 1]),
    reach=st.sampled_from([1, 3, 500, 2**31]),
    spread=st.sampled_from([3, 11, 64]),
    seed=st.integers(0, 2**32),
)
def test_any_change_to_any_bits_comes_back_exactly(dtype, count, share, reach, spread, seed):
    random, kind = np.random.default_rng(seed), bits_dtype(DTYPES[dtype][0])
    old = (random.integers(0, 2**63, count, np.uint64) * np.uint64(3) >> np.uint64(64 - spread)).astype(kind)
    steps = random.integers(-reach, reach + 1, count) * (random.random(count) < share)
    coded = round_trip(old, old + steps.astype(kind), dtype)
    assert len(coded) <= old.nbytes + 64


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_an_rl_step_takes_the_class_coder_and_beats_the_plain_mode(dtype):
    old, new = rl_step(dtype)
    coded = round_trip(old, new, dtype)
    assert coded[0] == Mode.CLASSES
    assert len(coded) < len(planes.pack(old ^ new))


def test_a_bf16_change_costs_under_a_byte():
    old, new = rl_step("BF16")
    assert len(segment.encode(old, new, "BF16")[0]) < np.count_nonzero(old != new)


def test_changes_at_both_ends_of_a_full_block_survive_the_long_gap():
    old = np.full(2**21, 0x3C00, np.uint16)
    new = old.copy()
    new[:500] += 1
    new[-1] -= 1
    assert round_trip(old, new, "BF16")[0] == Mode.CLASSES


@pytest.mark.parametrize("dtype", ["BF16", "F32"])
def test_the_widest_step_fits(dtype):
    kind = bits_dtype(DTYPES[dtype][0])
    old = np.zeros(1000, kind)
    old[:2] = np.iinfo(kind).max, np.iinfo(kind).max >> 1
    new = old.copy()
    new[:2] = old[1], old[0]
    assert round_trip(old, new, dtype)[0] == Mode.CLASSES


def test_whole_bf16_weights_pack_to_two_thirds():
    weights = to_numpy((0.02 * torch.randn(10**6, generator=torch.Generator().manual_seed(0))).bfloat16())
    packed = planes.pack(weights)
    assert len(packed) < 0.68 * weights.nbytes
    assert np.array_equal(planes.unpack(memoryview(packed), len(weights), weights.dtype), weights)


@seeded
@given(size=st.integers(1, 5000), data=st.data())
def test_a_subset_reads_back(size, data):
    members = np.array(sorted(data.draw(st.sets(st.integers(0, size - 1)))), np.int32)
    words = np.zeros(size + 16, np.int64)
    end = bitstream.put_subset(words, 3, members, size)
    found, position = bitstream.get_subset(words, 3, end, size)
    assert (found.tolist(), position) == (members.tolist(), end)
    assert bitstream.get_subset(words, 3, end - 1, size)[1] == -1


def test_a_wrong_base_is_found_out_in_every_mode_that_has_one():
    old, new = rl_step("BF16", 5000)
    wrong = old.copy()
    wrong[77] ^= 1
    for target, mode in ((old, Mode.SAME), (new, Mode.CLASSES), (old[::-1].copy(), Mode.PLAIN)):
        coded = segment.encode(old, target, "BF16")[0]
        assert coded[0] == mode
        with pytest.raises(WrongBase):
            segment.apply(wrong.copy(), coded, "BF16")


def mangle_segments(rounds):
    random, refused = np.random.default_rng(0), 0
    old, new = rl_step("BF16", 3000, 1e-4)
    sound = [
        segment.encode(base, target, "BF16")[0] for base, target in ((old, new), (old, ~old), (None, new))
    ]
    for turn in range(rounds):
        coded = bytearray(sound[0] if turn % 4 else sound[turn // 4 % 3])
        for _ in range(random.integers(1, 4)):
            start = int(random.integers(0, len(coded) + 1))
            filler = [b"", bytes(40), b"\xff" * 9, random.bytes(1)][random.integers(4)]
            coded[start : start + int(random.choice([0, 1, 10**4]))] = filler
        block = old[: random.integers(1, len(old))].copy() if turn % 3 == 0 else old.copy()
        try:
            segment.apply(block, bytes(coded), "BF16")
        except (Malformed, WrongBase):
            refused += 1
        else:
            assert np.array_equal(block, new) or np.array_equal(block, ~old)
    assert refused > rounds / 2


@pytest.mark.slow
def test_mangled_segments_stay_in_bounds(tmp_path):
    """In a process whose kernels are compiled with bounds checks, which raise IndexError."""
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    code = "from tests.codec.test_segment import mangle_segments; mangle_segments(20000)"
    command = [*forks.prefix("torch"), sys.executable, "-c", code]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_fused_cast_rounds_every_tie_as_torch_does_and_leaves_nan_to_it():
    upper = np.arange(2**16, dtype=np.uint32) << 16
    wide = np.concatenate([upper | low for low in np.array([0, 0x7FFF, 0x8000, 0x8001], np.uint32)])
    old = np.repeat(np.arange(2**16, dtype=np.uint16), 4)
    assert compare_rounded(np.full(64, 0x7F80, np.uint16), np.full(64, 0x7F800001, np.uint32)) is None
    wide[np.isnan(wide.view(np.float32))] = 0
    expected = compare(old, to_numpy(torch.from_numpy(wide).view(torch.float32).bfloat16()))
    found = compare_rounded(old, wide)
    assert np.array_equal(found.positions, expected.positions)
    assert np.array_equal(found.values, expected.values)


def test_cached_kernels_load_without_the_compiler_and_not_after_a_callee_changes(tmp_path):
    package = Path(segment.__file__).parent.parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    code = """
import sys, numpy as np
from pulse_p2p.codec.change import compare
assert compare(np.zeros(99, "u2"), np.arange(99, dtype="u2")).positions.tolist() == list(range(1, 99))
print("numba.np.arraymath" in sys.modules)
"""

    def compiles():
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "True\n"

    assert [compiles(), compiles()] == [True, False]
    with (tmp_path / package.name / "codec" / "intrinsics.py").open("a") as file:
        file.write("\n")
    assert compiles()


@pytest.mark.parametrize("trouble", ["no folder", "a full disk"])
def test_a_kernel_runs_where_it_cannot_be_cached(monkeypatch, tmp_path, trouble):
    def refuse(*_, **__):
        raise OSError(trouble)

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as patched:
        if trouble == "no folder":
            patched.setattr("tempfile.TemporaryFile", refuse)
        double = kernel(lambda number: 2 * number)
    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    assert double(21) == 42 and not list(tmp_path.rglob("*.nb?"))
