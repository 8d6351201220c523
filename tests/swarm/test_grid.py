"""The 8-bit grid in the protocol. Each commit is compared with the documented rule, worked out apart."""

import pytest
import torch

from pulse_p2p.errors import InputError
from pulse_p2p.records.layout import SCALES
from tests.support.grid import Grid, MatrixRun
from tests.support.memory import Swarm, started
from tests.support.replicas import replica_tensor
from tests.support.weights import as_module, assert_same


def following(run, *names, **options):
    """Each peer has a model, which takes every version by a scatter."""
    swarm = started(run, *names, grid=Grid(**options))
    models = {name: as_module(run.weights) for name in names}
    for name, model in models.items():
        swarm.peers[name].writer.feed.copy(model, swarm.peers[name].replica, 1)
    return swarm, models


@pytest.mark.parametrize(
    ("dtype", "by_rows"), [(torch.bfloat16, False), (torch.float16, False), (torch.bfloat16, True)]
)
def test_a_model_follows_by_scatters_while_scales_are_renewed(dtype, by_rows):
    swarm, models = following(run := MatrixRun(dtype=dtype), "a", "b", by_rows=by_rows)
    for version in range(2, 8):
        swarm.publish(run.step())
        swarm.settle()
        if version % 3:  # so that some arrive together
            assert swarm.peers["b"].writer.feed.scatter(models["b"]) == version
            assert_same(models["b"].state_dict(), swarm.published[version])
    assert [via for _, via in swarm.peers["b"].commits] == ["full"] + 6 * ["patch"]
    for name, tensor in run.weights.items():
        assert (models["b"].state_dict()[name].float() - tensor).norm() < 0.015 * tensor.float().norm()


def test_a_row_that_lies_across_two_blocks_has_one_scale():
    swarm, models = following(run := MatrixRun(2, (1500, 3001)), "a", by_rows=True)
    run.master["layers.0.weight"][2**22 // 3001, -1] = 9  # in the second block
    swarm.publish(run.step())
    swarm.settle()
    assert swarm.peers["a"].writer.feed.scatter(models["a"]) == 2
    assert_same(models["a"].state_dict(), swarm.published[2])


def test_scales_that_fill_several_blocks_each_reach_their_codes(monkeypatch):
    monkeypatch.setattr("pulse_p2p.records.layout.BLOCK_BYTES", 2048)
    swarm, models = following(run := MatrixRun(3, (90, 416)), "a")
    assert len(swarm.peers["a"].replica.layout.specs[SCALES].blocks()) == 4
    run.master["layers.1.weight"] *= 1.3  # a new scale for every group, and nearly the same codes
    for version in (2, 3):
        swarm.publish(run.step())
        swarm.settle()
        assert swarm.peers["a"].writer.feed.scatter(models["a"]) == version
        assert_same(models["a"].state_dict(), swarm.published[version])


def test_a_scale_that_changes_alone_reaches_the_model():
    (run := MatrixRun()).master["layers.2.weight"][::3] *= 64  # so that scales fall into several classes
    swarm, models = following(run, "a")
    (weights := run.weights)["layers.2.weight"] *= 4
    assert swarm.publish(weights).changed == 150 * 416 // 32
    swarm.settle()
    assert swarm.peers["a"].writer.feed.scatter(models["a"]) == 2
    assert_same(models["a"].state_dict(), swarm.published[2])


def test_volunteers_follow_a_step_that_is_far_smaller_than_a_code_without_lag():
    run = MatrixRun(1, (2000, 416), dtype=torch.float16)
    swarm, name = started(run, "a", grid=Grid()), "layers.0.weight"
    before = run.weights[name].float()
    direction = torch.randn(2000, 416, generator=torch.Generator().manual_seed(1)).sign()
    run.master[name] += 1e-5 * direction  # a fiftieth of a code
    swarm.publish(run.weights)
    swarm.settle()
    served = replica_tensor(swarm.peers["a"].replica, name).float() - swarm.published[1][name]
    moved = float(((run.weights[name] - before) * direction).mean())
    assert float((served * direction).mean()) == pytest.approx(moved, rel=0.1)


def test_blocks_that_do_not_change_cost_a_patch_nothing():
    sizes = []
    for tensors in (3, 300):
        swarm = started(run := MatrixRun(tensors, (4, 32)), "a", grid=Grid())
        (weights := run.weights)["layers.0.weight"][0, 0] *= -1
        before, patch = swarm.peers["a"].received, swarm.publish(weights).patch
        swarm.settle()
        assert swarm.peers["a"].received - before == patch.size  # so it has worked the table out
        sizes.append(patch.size)
    assert max(sizes) < 64


def test_codes_take_half_the_room_and_their_patches_far_less():
    def sizes(grid):
        swarm = started(run := MatrixRun(size=(500, 1024), rate=1e-6), grid=grid)
        manifest = swarm.publish(run.step())
        return manifest.model_bytes, manifest.patch.size

    (model, patch), (codes, steps) = sizes(None), sizes(Grid())
    assert codes < 0.54 * model
    assert steps < patch / 5


def test_routers_and_what_is_kept_in_fp32_stay_exact():
    run, routers = MatrixRun(), ["mlp.gate.weight", "mlp.router.weight"]
    exact = dict.fromkeys(routers, run.weights["layers.0.weight"]) | {"kept": torch.randn(40, 40)}
    swarm = Swarm(grid=Grid(routers))
    swarm.publish(run.weights | exact)
    peer = swarm.add("a", "trainer")
    swarm.settle()
    assert_same({name: replica_tensor(peer.replica, name) for name in exact}, exact)


def test_a_row_that_is_not_finite_is_served_as_nan_and_recovers():
    swarm, models = following(run := MatrixRun(), "a")
    peer, name = swarm.peers["a"], "layers.2.weight"
    peer.flipped = True  # NaN has many forms
    (broken := run.weights)[name][[3, 5], 7] = torch.tensor([torch.nan, -torch.inf]).bfloat16()
    swarm.publish(broken)
    swarm.settle()
    assert peer.writer.feed.scatter(models["a"]) == 2
    assert (~models["a"].state_dict()[name].isfinite()).any(1).nonzero().flatten().tolist() == [3, 5]
    swarm.publish(run.weights)
    swarm.settle()
    assert peer.writer.feed.scatter(models["a"]) == 3
    assert_same(models["a"].state_dict(), swarm.published[1])


@pytest.mark.parametrize("name", ["layers.3.weight", SCALES])
def test_damage_is_repaired(name):
    swarm, _ = following(run := MatrixRun(), "a")
    peer = swarm.peers["a"]
    peer.replica.tensor(peer.replica.layout.specs[name])[5] ^= 1
    swarm.publish(run.step())
    swarm.settle()
    assert peer.commits[-1] == (2, "repair")


def test_the_bf16_checkpoint_that_the_run_began_with_makes_a_join_a_shortcut():
    first = (run := MatrixRun()).weights
    swarm = started(run, grid=Grid())
    for _ in range(30):
        manifest = swarm.publish(run.step())
    joiner = swarm.add("a", "trainer", start_from=first)
    swarm.settle()
    assert joiner.said == ["The checkpoint to start from is version 1."]
    assert joiner.received < manifest.model_bytes / 5


@pytest.mark.parametrize(
    ("first", "later", "given", "words"),
    [(Grid, Grid, -2, "8-bit grid"), (Grid, None, 0, "saves little"), (None, Grid, 0, "saves little")],
)
def test_a_checkpoint_that_makes_no_shortcut_is_told_why(first, later, given, words):
    checkpoints = [(run := MatrixRun()).weights]
    swarm = started(run, grid=first and first())
    if later is not first:
        swarm.grid = later and later()
    for _ in range(5):
        checkpoints.append(run.step())
        swarm.publish(checkpoints[-1])
    joiner = swarm.add("a", "trainer", start_from=checkpoints[given])
    swarm.settle()
    assert joiner.version == 6
    assert words in joiner.said[0]


def test_a_swarm_may_move_to_the_grid_and_back():
    swarm = started(run := MatrixRun(), "a")
    for grid in (Grid(), None):
        swarm.grid = grid
        for _ in range(2):
            swarm.publish(run.step())
            swarm.settle()
    assert swarm.peers["a"].version == 5


@pytest.mark.parametrize(
    ("dtypes", "words"),
    [
        ([torch.float32] * 2, "bf16 or fp16"),
        ([torch.float8_e4m3fn], "quantised already"),
        ([torch.float16, torch.int32], "quantised already"),
    ],
)
def test_weights_that_the_grid_is_not_for_are_refused(dtypes, words):
    with pytest.raises(InputError, match=words):
        Swarm(grid=Grid()).publish({f"{n}.weight": torch.ones(32, 32).to(d) for n, d in enumerate(dtypes)})
