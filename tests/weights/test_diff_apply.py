"""`pulse_p2p.diff` and `pulse_p2p.apply`."""

import numpy as np
import pytest
import torch

import pulse_p2p
from pulse_p2p import BadPatch, InputError, LayoutChanged, WrongBase
from pulse_p2p.checkpoints.tensors import TORCH_DTYPES
from pulse_p2p.codec import segment
from tests.support.models import logits, tiny_model, train
from tests.support.weights import Run, assert_same, bits, clone, noise


def round_trip(old, new, **options):
    patch, target = pulse_p2p.diff(old, new, **options), clone(old)
    pulse_p2p.apply(target, patch, **options)
    assert_same(target, new)
    return patch


@pytest.fixture
def step():
    run = Run()
    old, new = run.weights, run.step()
    return old, new, pulse_p2p.diff(old, new)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_zeros_nans_infinities_and_subnormals_keep_their_bits(dtype):
    tiny, inf, nan = torch.finfo(dtype).smallest_normal / 4, float("inf"), float("nan")
    special = torch.tensor([0.0, -0.0, tiny, -tiny, inf, -inf, 1.0, nan, nan], dtype=torch.float64).to(dtype)
    bits(special)[-dtype.itemsize] ^= 1  # another payload
    padding = torch.ones(5000, dtype=dtype)  # keeps the change sparse
    old = torch.cat([special.repeat_interleave(len(special)), padding])
    round_trip({"w": old}, {"w": torch.cat([special.repeat(len(special)), padding])})


def test_an_unchanged_nan_costs_nothing():
    nans, ones = ({"w": torch.full((10_000,), value, dtype=torch.bfloat16)} for value in (float("nan"), 1.0))
    assert len(round_trip(nans, clone(nans))) == len(round_trip(ones, clone(ones)))


def test_every_dtype_and_shape_in_one_checkpoint():
    old, new = (
        {
            f"{code} {shape}": noise(dtype, shape, seed)
            for code, dtype in TORCH_DTYPES.items()
            for shape in ((), (0,), (3, 0), (1,), (17, 33))
        }
        for seed in (0, 1)
    )
    round_trip(old, new)


@pytest.mark.slow
def test_a_tensor_of_over_two_to_the_31_elements():
    count = 2**31 + 4097
    # numpy's zeros take no memory until they are written.
    old, new = (torch.from_numpy(np.zeros(count, np.int16)).view(torch.bfloat16) for _ in range(2))
    places = [0, 2**31 - 1, 2**31, count - 1]
    new[places] = torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=torch.bfloat16)
    patch = pulse_p2p.diff({"w": old}, {"w": new})
    pulse_p2p.apply({"w": old}, patch)
    assert old[places].tolist() == [1, 2, 3, 4]
    assert torch.equal(old.view(torch.int16), new.view(torch.int16))


def test_no_change_is_tiny_and_total_change_is_no_larger_than_the_weights():
    old, new = ({"w": noise(torch.bfloat16, (3_000_000,), seed)} for seed in (0, 1))
    assert len(round_trip(old, clone(old))) < 100
    assert len(round_trip(old, new)) < new["w"].nbytes + 120


def test_the_patch_does_not_depend_on_threads_or_on_the_order_of_names(step):
    old, new, patch = step
    assert round_trip(dict(reversed(old.items())), new, threads=1) == round_trip(old, new, threads=5) == patch


def test_strided_tensors_and_parameters_are_patched_where_they_are():
    run = Run(tensors=2, size=3000 * 900)
    old, new = (
        {name: t.view(3000, 900).T for name, t in weights.items()} for weights in (run.weights, run.step())
    )
    patch = pulse_p2p.diff(old, new)
    assert patch == pulse_p2p.diff(
        *({n: t.contiguous() for n, t in weights.items()} for weights in (old, new))
    )
    target = {
        "layers.0.weight": old["layers.0.weight"],
        "layers.1.weight": old["layers.1.weight"].contiguous(),
    }
    target = {name: torch.nn.Parameter(tensor) for name, tensor in target.items()}
    pulse_p2p.apply(target, patch)
    assert_same(target, new)


@pytest.mark.parametrize("made_from", ["shared", "copied", "unlisted"])
def test_a_tied_head_is_sent_once_and_patched_once(made_from):
    trainer, target = tiny_model(), tiny_model().bfloat16()

    def unlisted():
        return {name: tensor.detach().bfloat16() for name, tensor in trainer.named_parameters()}

    def view(weights):
        head = weights["model.embed_tokens.weight"]
        return weights | {"shared": {"lm_head.weight": head}, "copied": {"lm_head.weight": head.clone()}}.get(
            made_from, {}
        )

    old = unlisted()
    train(trainer, 0, 1e-3)
    new = unlisted()
    patch = pulse_p2p.diff(view(old), view(new))
    assert len(patch) < len(pulse_p2p.diff(old, new)) + 60
    pulse_p2p.apply(target.state_dict(), patch)
    assert torch.equal(logits(target), logits(trainer.bfloat16()))


def test_overlapping_views_are_patched_once():
    run = Run(tensors=1, size=10_000, rate=1e-3)
    old, new = (
        {"all": t, "part": t[100:5000], "turned": t.view(100, 100).T}
        for t in (*run.weights.values(), *run.step().values())
    )
    pulse_p2p.apply(old, pulse_p2p.diff(old, new))
    assert_same(old, new)


def test_tensors_that_are_tied_only_in_the_target_are_refused_untouched():
    shared = torch.ones(1000)
    patch = pulse_p2p.diff({"a": shared, "b": shared}, {"a": shared * 2, "b": shared * 3})
    with pytest.raises(LayoutChanged, match="shares memory"):
        pulse_p2p.apply({"a": shared, "b": shared}, patch)
    assert torch.equal(shared, torch.ones(1000))


def test_tensors_that_become_tied_are_each_patched_from_their_own_base():
    shared = torch.full((1000,), 5.0)
    round_trip({"a": torch.ones(1000), "b": torch.zeros(1000)}, {"a": shared, "b": shared})


@pytest.mark.parametrize("threads", [1, 3])
def test_a_wrong_base_changes_nothing(step, threads):
    old, _, patch = step
    bits(old["layers.7.weight"])[9] ^= 1  # the last tensor, so the others have been patched by then
    before = clone(old)
    with pytest.raises(WrongBase, match=r"layers\.7\.weight"):
        pulse_p2p.apply(old, patch, threads=threads)
    assert_same(old, before)


def test_applying_a_patch_twice_is_a_wrong_base(step):
    old, new, patch = step
    pulse_p2p.apply(old, patch)
    with pytest.raises(WrongBase):
        pulse_p2p.apply(old, patch)
    assert_same(old, new)


def test_an_interrupt_changes_nothing(step, monkeypatch):
    old, _, patch = step
    before, check, calls = clone(old), segment.check, iter(range(100))

    def interrupted(*arguments):
        if next(calls) == 5:
            raise KeyboardInterrupt
        check(*arguments)

    monkeypatch.setattr(segment, "check", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pulse_p2p.apply(old, patch, threads=2)
    assert_same(old, before)


def test_a_patch_cut_or_altered_anywhere_changes_nothing():
    run = Run(tensors=2, size=2000)
    old = run.weights
    before, patch = clone(old), pulse_p2p.diff(old, run.step())
    for place in range(len(patch)):
        for bad in (patch[:place], patch[:place] + bytes([patch[place] ^ 0x10]) + patch[place + 1 :]):
            with pytest.raises(BadPatch):
                pulse_p2p.apply(old, bad)
    assert_same(old, before)


def test_a_patch_from_a_later_release_says_to_upgrade(step):
    old, _, patch = step
    with pytest.raises(BadPatch, match="upgrade"):
        pulse_p2p.apply(old, patch[:8] + b"\x02" + patch[9:])


@pytest.mark.parametrize(
    "change",
    [
        lambda new: new.update(extra=torch.ones(3)),
        lambda new: new.pop("layers.2.weight"),
        lambda new: new.update({"layers.2.weight": new["layers.2.weight"].view(200, 200)}),
        lambda new: new.update({"layers.2.weight": new["layers.2.weight"].half()}),
    ],
)
def test_a_changed_layout_is_refused_in_place(step, change):
    old, new, _ = step
    change(new)
    before, patch = clone(old), pulse_p2p.diff(old, new)
    with pytest.raises(LayoutChanged, match=r"extra|layers\.2"):
        pulse_p2p.apply(old, patch)
    assert_same(old, before)


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ([torch.ones(1)], "mapping"),
        ({"w": [1.0]}, "torch tensor"),
        ({"w": torch.ones(1, dtype=torch.complex128)}, "unsupported dtype"),
        ({"w": torch.ones(1, device="meta")}, "meta"),
        ({"w" * 2000: torch.ones(1)}, "limits"),
    ],
)
def test_things_that_are_not_weights_are_named(weights, words):
    with pytest.raises(InputError, match=words):
        pulse_p2p.diff(weights, weights)
