"""Publishing from four ranks on gloo, each of which compares its own shard."""

import math
from random import Random

import numpy as np
import pytest
import torch

from pulse_p2p.checkpoints import conversion
from pulse_p2p.checkpoints.regions import Box, regions
from pulse_p2p.checkpoints.sharded import whole_shapes
from pulse_p2p.codec.change import catch_up
from pulse_p2p.weights.ranks.link import Link
from tests.support.families import FAMILIES, family_model
from tests.support.sharding import launch


@pytest.mark.parametrize("family", FAMILIES)
def test_any_shard_of_any_family_is_found_in_the_checkpoints_tensors(family):
    shapes, random = whole_shapes((model := family_model(family)).state_dict()), Random(0)
    shapes["fused"], turned = (3, 8, 5), conversion.Piece("fused", (2, 5, 4), (40, 1, 5), 60)
    for piece in [turned, *conversion.for_saving(model, shapes).pieces.values()]:
        shape = shapes[piece.whole]
        whole = torch.arange(count := math.prod(shape)).view(shape)
        cuts = [slice(*sorted(random.choices(range(size + 1), k=2))) for size in shape]
        run = slice(*sorted(random.choices(range(count + 1), k=2)))
        for held, local in (
            (Box.of(shape, [cut.start for cut in cuts], whole[tuple(cuts)].shape), whole[tuple(cuts)]),
            (Box.run(count, run.start, run.stop), whole.view(-1)[run]),
        ):
            wanted = piece.of(whole).flatten().numpy()
            found = np.full(len(wanted), -1)
            for box, view in regions(piece, shape, held):
                positions = box.positions(np.arange(box.count))
                found[positions] = view.of(local).flatten()
                assert box.before(at := random.randrange(len(wanted) + 1)) == (positions < at).sum()
            assert np.array_equal(found, np.where(np.isin(wanted, local), wanted, -1))


@pytest.mark.slow
def test_patches_are_those_of_one_process_however_the_model_is_sharded(tmp_path):
    assert launch("patches", tmp_path) == [0] * 4


@pytest.mark.slow
def test_no_mishap_on_one_rank_spoils_the_next_step(tmp_path):
    assert launch("mishaps", tmp_path) == [0] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("who", "rank"), [("a rank before the step", 3), ("a rank in the step", 1), ("the sender in the step", 0)]
)
def test_a_rank_that_dies_fails_publish_on_all_others(tmp_path, who, rank):
    assert launch(who, tmp_path) == [9 * (each == rank) for each in range(4)]


@pytest.mark.parametrize("count", [0, 70, 1 << 16, (3 << 16) + 5])
def test_catching_up_finds_and_writes_every_change(count):
    random = np.random.default_rng(count)
    old = random.integers(0, 1 << 16, count, np.uint16)
    new = old ^ (random.random(count) < 0.3).astype(np.uint16)
    places = np.flatnonzero(old != new)
    change = catch_up(old, new)
    assert np.array_equal(change.positions, places) and np.array_equal(change.values, new[places])
    assert np.array_equal(old, new)


def test_received_arrays_share_memory_only_with_those_that_are_gone(monkeypatch):
    frames = []
    monkeypatch.setattr(torch.distributed, "send", lambda frame, *_: frames.append(frame.clone()))
    monkeypatch.setattr(torch.distributed, "recv", lambda frame, *_: frame.copy_(frames.pop(0)))
    link = Link()

    def passed(value):
        link.send(0, np.full(100_000, value))
        return link.receive(0)

    kept = passed(1)[10:][:10]
    place = passed(2).ctypes.data
    assert passed(3).ctypes.data == place and kept.tolist() == [1] * 10
