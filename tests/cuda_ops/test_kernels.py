"""The Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter. Needs no hivemind."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import cuda_ops
from cuda_ops import dispatch
from pulse_p2p.codec import grid
from tests import ROOT
from tests.support import forks
from tests.support.weights import assert_same, bits, clone, noise

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTHS = [torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64]

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
either_way = pytest.mark.parametrize("kernel", [pytest.param(True, marks=needs_triton), False])


def indices(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


@either_way
@pytest.mark.parametrize("dtype", WIDTHS)
def test_scatter_writes_exactly_the_changes(poisoned, dtype, kernel):
    generator, width = torch.Generator().manual_seed(0), dtype.itemsize
    pool = noise(dtype, (40_000,))  # the tensors lie side by side, so a stray write would show
    expected, parts = pool.clone(), []
    counts = {"none": 0, "one": 1, "under": 1023, "tile": 1024, "over": 1025, "many": 3000}
    for place, (name, count) in enumerate(counts.items()):
        for offset, size in ((0, 3000), (3000, 3001)):
            chosen = torch.randperm(size, generator=generator)[:count]
            values = noise(dtype, (count,), seed=place + offset + 1)
            parts.append((name, offset, chosen.int(), values))
            bits(expected).view(-1, width)[6001 * place + offset + chosen] = bits(values).view(-1, width)
    pool = pool.to(DEVICE)
    targets = [(name, pool[6001 * place : 6001 * (place + 1)]) for place, name in enumerate(counts)]
    cuda_ops.scatter(cuda_ops.pack(parts), targets, kernel=kernel)
    assert_same({"pool": pool}, {"pool": expected})


@either_way
def test_scatter_reaches_past_32_bit_offsets(kernel):
    tensor = torch.empty(2**32 + 100, dtype=torch.uint8, device=DEVICE)  # untouched pages cost nothing
    places = [5, 2**31 + 5, 2**32 + 5, 2**32 + 99]
    tensor[places] = 0
    values = torch.tensor([1, 2, 3], dtype=torch.uint8)
    parts = [("w", 2**31, indices(5), values[:1]), ("w", 2**32, indices(99, 5), values[1:])]
    cuda_ops.scatter(cuda_ops.pack(parts), [("w", tensor)], kernel=kernel)
    assert tensor[places].tolist() == [0, 1, 3, 2]


@either_way
def test_scatter_reaches_an_index_whose_byte_offset_needs_64_bits(kernel):
    tensor, last = torch.empty(2**29 + 2, dtype=torch.int64, device=DEVICE), 2**29 + 1
    tensor[[1, last]] = 0
    cuda_ops.scatter(
        cuda_ops.pack([("w", 0, indices(last), torch.tensor([-7]))]), [("w", tensor)], kernel=kernel
    )
    assert tensor[[1, last]].tolist() == [0, -7]


@either_way
def test_scatter_casts_and_follows_strides(kernel):
    changes = cuda_ops.pack([("w", 1, indices(0, 4), torch.tensor([1.5, -2.25], dtype=torch.bfloat16))])
    wide, turned = torch.zeros(2, 3, device=DEVICE), torch.zeros(3, 2, dtype=torch.half, device=DEVICE).T
    cuda_ops.scatter(changes, [("w", wide), ("w", turned)], kernel=kernel)
    assert wide.tolist() == turned.tolist() == [[0, 1.5, 0], [0, 0, -2.25]]


@needs_triton
def test_a_whole_model_takes_one_launch(monkeypatch):
    from cuda_ops import kernels

    real, grids = kernels.scatter_kernel, []

    class Counted:
        def __getitem__(self, grid):
            grids.append(grid)
            return real[grid]

    monkeypatch.setattr(kernels, "scatter_kernel", Counted())
    tensors = {str(n): torch.zeros(10, device=DEVICE) for n in range(50)}
    parts = [(name, 0, indices(int(name) % 10), torch.ones(1)) for name in tensors]
    cuda_ops.scatter(cuda_ops.pack(parts), tensors.items(), kernel=True)
    assert len(grids) == 1
    assert all(tensor.nonzero().tolist() == [[int(name) % 10]] for name, tensor in tensors.items())


@either_way
def test_a_change_out_of_bounds_or_without_a_tensor_writes_nothing(kernel):
    tensors = {"a": torch.zeros(4, device=DEVICE), "b": torch.zeros(4, device=DEVICE)}
    before, first = clone(tensors), ("a", 0, indices(1), torch.ones(1))
    for bad, error in (
        (("b", 2, indices(2)), IndexError),
        (("b", 0, indices(-1)), IndexError),
        (("c", 0, indices(0)), KeyError),
    ):
        with pytest.raises(error):
            cuda_ops.scatter(cuda_ops.pack([first, (*bad, torch.ones(1))]), tensors.items(), kernel=kernel)
    assert_same(tensors, before)


@pytest.fixture
def poisoned(monkeypatch):
    """Fresh tensors come full of set bits, so an output that a kernel fails to write cannot pass as zero."""
    empty = torch.empty

    def poison(*arguments, **options):
        tensor = empty(*arguments, **options)
        tensor.view(-1).view(torch.uint8).fill_(0xA5)
        return tensor

    monkeypatch.setattr(torch, "empty", poison)


def reference_diff(new, old):
    new, old = (bits(tensor).view(-1, old.element_size()) for tensor in (new.cpu().to(old.dtype), old))
    changed = torch.nonzero((new != old).any(dim=1))[:, 0]
    return changed.int(), new[changed].flatten()


@either_way
@pytest.mark.parametrize(
    ("source", "dtype"),
    [*((dtype, dtype) for dtype in WIDTHS), (torch.float32, torch.bfloat16), (torch.float32, torch.half)],
)
def test_diff_finds_exactly_the_changes_and_updates_the_copy(poisoned, monkeypatch, source, dtype, kernel):
    monkeypatch.setattr(sys.modules["cuda_ops.diff"], "BATCH", 9000)  # so that these take several batches
    generator, pairs = torch.Generator().manual_seed(0), []
    for size, share in ((0, 0), (1, 1), (2047, 0.5), (2048, 0), (2049, 1), (9000, 0.01), (5000, 0.01)):
        new = noise(source, (size,), size) if source == dtype else noise(source, (size,), size).nan_to_num(0)
        old = new.to(dtype, copy=True)
        bits(old).view(-1, dtype.itemsize)[torch.rand(size, generator=generator) < share, -1] ^= 0x80
        pairs.append((new.to(DEVICE), old.to(DEVICE)))
    expected = [reference_diff(*pair) for pair in pairs]
    found = list(cuda_ops.diff(pairs, kernel=kernel))
    for (new, old), (indices, values), (right_indices, right_values) in zip(
        pairs, found, expected, strict=True
    ):
        assert (indices.dtype, values.dtype) == (torch.int32, dtype)
        assert torch.equal(indices, right_indices)
        assert torch.equal(bits(values), right_values)
        assert_same({"copy": old}, {"copy": new.to(dtype)})


@either_way
def test_diff_rounds_every_tie_as_torch_does_and_keeps_nan(poisoned, kernel):
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    new = torch.cat([upper | low for low in (0x7FFF, 0x8000, 0x8001)]).view(torch.float32).to(DEVICE)
    old = torch.zeros_like(new, dtype=torch.bfloat16)
    list(cuda_ops.diff([(new, old)], kernel=kernel))
    assert torch.equal(old.isnan(), new.isnan())
    assert_same({"w": old[~new.isnan()]}, {"w": new[~new.isnan()].bfloat16()})


def reference_checksum(tensor):
    total, width, raw = 0, tensor.element_size(), bits(tensor).numpy().tobytes()
    for index in range(tensor.numel()):
        mixed = (index * 0x1E3779B97F4A7C15 % 2**64) >> 32
        total += int.from_bytes(raw[index * width : (index + 1) * width], "little") * (
            mixed ^ mixed >> 15 | 1
        )
    return total % 2**64


@either_way
def test_checksum_is_its_formula(poisoned, monkeypatch, kernel):
    monkeypatch.setattr(sys.modules["cuda_ops.checksum"], "_SPAN", 5000)  # so that tensors have several spans
    tensors = [noise(dtype, shape) for dtype in WIDTHS for shape in ((), (0,), (4096,), (12_001,))]
    tensors.append(noise(torch.bfloat16, (30, 7)).T)
    found = cuda_ops.checksum([tensor.to(DEVICE) for tensor in tensors], kernel=kernel)
    assert found == [reference_checksum(tensor) for tensor in tensors]


@either_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_cast", [True, False])
@pytest.mark.parametrize(("width", "kind"), [(1100, torch.float32), (32, torch.float16)])
def test_the_grid_is_the_same_as_on_the_host(kernel, dtype, is_cast, width, kind):
    master = torch.randn(8 if width > 32 else 40, width, generator=torch.Generator().manual_seed(0))
    master[0], master[1], master[2, :4] = 0, 1e-33, torch.tensor([120, 0.5, 1.5, -2.5])  # ties
    master[8:] *= torch.logspace(-9, 8, len(master) - 8)[:, None]  # past both ends of fp16
    codes = torch.zeros(master.shape, dtype=torch.int8, device=DEVICE)
    scales = torch.zeros(len(master), dtype=kind, device=DEVICE)
    own = np.zeros(len(master), f"u{kind.itemsize}")
    for factors in ([1] * 5, [1.02, 1.3, 0.3, torch.nan, torch.inf], [1] * 5):
        new, before = master.clone(), codes.cpu().clone().view(-1)
        new[3:8] *= torch.tensor(factors)[:, None]
        given = (new if is_cast else new.to(dtype)).to(DEVICE)
        indices, values = cuda_ops.grid_diff(given, codes, scales, dtype, kernel=kernel)
        raw = new.to(dtype).view(torch.uint16).numpy()
        old = before.numpy().view(np.uint8)
        expected = grid.compare_groups(raw, "F16" if dtype == torch.float16 else "BF16", own, old, 0)
        assert indices.tolist() == expected.positions.tolist()
        assert values.tolist() == expected.values.view(np.int8).tolist()
        expected.write(old)
        assert np.array_equal(codes.cpu().view(-1), before)
        assert scales.cpu().numpy().tobytes() == own.tobytes()
    assert kind == torch.float16 or codes[2, :4].tolist() == [120, 0, 2, -2]


@either_way
@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "BF16"), (torch.float16, "F16")])
def test_the_largest_weights_stay_finite_on_the_grid(kernel, dtype, name):
    largest = torch.finfo(dtype).max
    new = torch.tensor([[largest, -largest, *[0] * 14]], dtype=dtype)
    own = np.array([largest / 123.6], np.float32)  # kept from before, so the nearest code lies beyond
    codes, scales = torch.zeros(1, 16, dtype=torch.int8, device=DEVICE), torch.tensor(own, device=DEVICE)
    cuda_ops.grid_diff(new.to(DEVICE), codes, scales, dtype, kernel=kernel)
    expected = grid.round_groups(raw := new.view(torch.uint16).numpy(), name, own.view(np.uint32))
    assert codes[0].tolist() == expected.view(np.int8).tolist() == [124, -124, *[0] * 14]
    assert (
        grid.expand(expected, scales.cpu().numpy().view(np.uint32), 0, 16, name).tolist() == raw[0].tolist()
    )


@needs_triton
@pytest.mark.parametrize("module", ["scatter", "diff", "checksum", "grid"])
def test_each_kernel_passes_the_trial_that_a_gpu_is_given(module):
    assert sys.modules[f"cuda_ops.{module}"]._trial(torch.device(DEVICE))


@either_way
def test_a_draw_is_the_argmax_with_the_documented_noise(kernel):
    def murmur3(*words):
        def turned(word, bits):
            return (word << bits | word >> 32 - bits) % 2**32

        state = 0
        for word in words:
            state = (
                turned(state ^ turned(word * 0xCC9E2D51 % 2**32, 15) * 0x1B873593 % 2**32, 13) * 5
                + 0xE6546B64
            ) % 2**32
        state ^= 4 * len(words)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            state = (state ^ state >> shift) * factor % 2**32
        return state

    assert murmur3(0x87654321) == 0xF55B516B  # a published test vector
    seeds, positions = [0, 5, 2**63 - 1, 2**40 + 3] * 3, list(range(0, 120_000, 10_000))
    scores = torch.randn(12, 1500, generator=torch.Generator().manual_seed(0))
    scores[:4, 100:] = -torch.inf
    hashes = [
        [murmur3(s % 2**32, s >> 32, at, n) for n in range(1500)]
        for s, at in zip(seeds, positions, strict=True)
    ]
    noise = -(-(1 - (torch.tensor(hashes, dtype=torch.float64) + 0.5) / 2**32).log()).log()
    drawn = cuda_ops.gumbel_argmax(scores.to(DEVICE), seeds, positions, kernel=kernel)
    assert drawn.tolist() == (scores + noise).argmax(-1).tolist()


@needs_triton
def test_the_benchmark_checks_all_three_kernels():
    command = [sys.executable, "-m", "cuda_ops", "--parameters", "5e4", "--tensors", "3", "--repeats", "1"]
    printed = subprocess.check_output([*forks.prefix("torch"), *command], cwd=ROOT, text=True)
    assert [line.split()[-1] for line in printed.splitlines() if "against torch" in line] == ["right"] * 3


@pytest.mark.parametrize("trial", [lambda device: False, lambda device: 1 / 0])
def test_a_gpu_where_the_kernel_fails_its_trial_gets_torch(trial):
    with pytest.warns(UserWarning, match="using torch instead"):
        assert not dispatch.use_kernel(torch.device("cuda"), None, trial)
    assert dispatch.use_kernel(torch.device("cuda"), None, lambda device: True)


@needs_triton
@pytest.mark.slow
def test_the_kernels_compile_for_each_architecture(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_kernels"],
        env=environment | {"TRITON_CACHE_DIR": str(tmp_path)},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.splitlines()) == {
        f"{kernel} {element} sm_{architecture}"
        for kernel in ("scatter_kernel", "diff_kernel", "checksum_kernel")
        for element in ("u8", "i16", "i32", "i64")
        for architecture in (80, 86, 90, 120)
    } | {
        f"{name}_kernel i32 sm_{number}"
        for name in ("gumbel", "grid", "attention")
        for number in (80, 86, 90, 120)
    }


def test_the_package_imports_nothing_of_the_project():
    code = "import cuda_ops, sys; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output(
        [*forks.prefix("torch"), sys.executable, "-c", code], cwd=ROOT, text=True
    )
    assert "torch" in loaded.split()
    assert not {"pulse_p2p", "hivemind", "numba"} & set(loaded.split())
