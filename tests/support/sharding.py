"""One rank of a run on gloo, for tests/weights/test_ranks.py. Arguments: a function and a folder."""

import copy
import os
import subprocess
import sys
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pulse_p2p
from pulse_p2p.checkpoints.cast import Cast
from pulse_p2p.checkpoints.live import LiveModel
from pulse_p2p.checkpoints.vetting import Vetter
from pulse_p2p.errors import InputError, MachineError
from pulse_p2p.versions.author import Author
from pulse_p2p.weights.grid import on_grid
from pulse_p2p.weights.ranks import batches, link
from pulse_p2p.weights.ranks.holder import Holder
from pulse_p2p.weights.ranks.ranks import Ranks
from tests import ROOT
from tests.support import forks
from tests.support.families import family_model
from tests.support.memory import CREDENTIALS, TRAINER
from tests.support.models import tiny_model
from tests.support.nodes import LONG, LOOPBACK, eventually

RANKS = 4


def launch(function, folder, python=None, module=__name__, size=RANKS):
    """Returns each rank's status."""
    command = [python] if python else [*forks.prefix(), sys.executable]
    shared = {"WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        ranks = []
        for rank in map(str, range(size)):
            environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(
                subprocess.Popen([*command, "-m", module, function, folder], cwd=ROOT, env=environment)
            )
            stack.callback(ranks[-1].kill)
        return [rank.wait(2 * LONG) for rank in ranks]


def run(functions):
    function, folder, rank, size = *sys.argv[1:], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # Longer than `launch` waits, so that a rank which hangs fails the test.
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", timedelta(seconds=9 * LONG), size, rank)
    functions[function](rank, Path(folder))


class Versions:
    """A publisher without its node."""

    def __init__(self, grid=None, sender=0, gpu_copy=None):
        self.author, self.ranks, self._naming = (
            Author(CREDENTIALS, TRAINER, None),
            Ranks(sender, gpu_copy),
            None,
        )
        self.author.is_on_grid, self.is_sender = bool(grid), dist.get_rank() == sender
        if grid == "rows":  # as a swarm that an earlier release began
            self.author._grid_for = lambda own: own.with_codes(codes_of(on_grid(own)), 0)

    def take(self, weights):
        model = self.ranks.read(weights)
        if not self.is_sender:
            return self.ranks.assist(model)
        with self.ranks.leading(model) as source_of:
            self._naming = model.name(Vetter(), self._naming)
            return self.author.capture(source_of(self._naming, Cast("BF16")))

    def write(self, capture):
        """The digest and the patch."""
        if self.is_sender:
            capture.mend()
            written = self.author.write(capture, None, {})
            return written.info.manifest.digest, written.chunks
        return None


def codes_of(layout):
    return {spec.name for spec in layout.tensors if spec.is_codes}


@torch.no_grad()
def train(tensors, seed, share=0.05):
    """Some weights change by enough to renew a scale."""
    random = torch.Generator().manual_seed(seed)
    for tensor in {each.data_ptr(): each for each in tensors.values()}.values():
        flat = tensor.view(-1)
        chosen = torch.randint(len(flat), [max(min(int(share * len(flat)), 20_000), 1)], generator=random)
        flat[chosen] += flat.abs().max() / 3 * torch.randn(len(chosen), generator=random)


def partitioned(tensor, rank, size):
    """With the attributes that ZeRO-3 gives a parameter. scripts/check-deepspeed.sh has the real thing."""
    each, placeholder = -(-tensor.numel() // size), torch.nn.Parameter(torch.empty(0))
    own = torch.nn.functional.pad(tensor.detach().reshape(-1), (0, each * size - tensor.numel()), value=9)
    placeholder.ds_tensor = own[rank * each :][:each].clone()
    placeholder.ds_tensor.ds_numel, placeholder.ds_process_group = each, SimpleNamespace(rank=lambda: rank)
    placeholder.ds_shape, placeholder.ds_numel = tensor.shape, tensor.numel()
    return placeholder


def spread(whole, place):
    """A module or a dict like `whole`, with each parameter as `place` has it."""
    if isinstance(whole, dict):
        return {name: place(tensor) for name, tensor in whole.items()}
    placed = {id(tensor): place(tensor.detach()) for tensor in whole.parameters()}
    as_parameters = {
        key: each if hasattr(each, "ds_shape") else torch.nn.Parameter(each) for key, each in placed.items()
    }
    return copy.deepcopy(whole, as_parameters)


def on_mesh(mesh, *dims):
    """Sharded along these dimensions, as far as a tensor has them."""

    def place(tensor):
        placements = [Replicate() if dim is None else Shard(dim % max(tensor.ndim, 1)) for dim in dims]
        placements = placements if tensor.ndim else [Replicate()] * len(dims)
        return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)

    return lambda whole: spread(whole, place)


def with_fsdp_and_tensor_parallelism(mesh):
    def shard(whole):
        for layer in (model := copy.deepcopy(whole)).model.layers:
            styles = {"mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
            fully_shard(parallelize_module(layer, mesh["tp"], styles, src_data_rank=None), mesh=mesh["dp"])
        return fully_shard(model, mesh=mesh["dp"])

    return shard


def assert_as_one_process(whole, shard, grid, **options):
    """A first version, a plain step, two steps that merge, and one that changes nothing."""
    sharded, single = Versions(grid, **options), Versions(grid, options.get("sender", 0))
    with mock.patch.object(Holder, "begin_copy", autospec=True, side_effect=Holder.begin_copy) as begun:
        begun.__name__ = "begin_copy"
        for step in range(5):
            if step < 4:
                train(whole if isinstance(whole, dict) else whole.state_dict(), step)
            captures = sharded.take(shard(whole)), single.take(whole)
            if step != 2:
                assert sharded.write(captures[0]) == single.write(captures[1]), (
                    grid,
                    step,
                    list(LiveModel(whole).shapes)[-3:],
                )
    assert begun.call_count == 1  # so every later step was found by the ranks


def patches(rank, _):
    batches._BATCH_BYTES = 4096
    line, three = DeviceMesh("cpu", [0, 1, 2, 3]), DeviceMesh("cpu", [1, 2, 3])
    square = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))

    def zero(size):
        """With three, a fourth rank holds what the first does."""
        return lambda whole: spread(whole, partial(partitioned, rank=rank % size, size=size))

    torch.manual_seed(0)
    odd = {"scalar": torch.tensor(1.0), "few.weight": torch.randn(2, 96)}
    odd |= {"embed.weight": (embedding := torch.randn(50, 64)), "head.weight": embedding}
    large = {"blocks.weight": torch.randn(2731, 1568), "small.weight": torch.randn(7, 32)}
    mixture = family_model("qwen3_moe", num_hidden_layers=1)
    for whole, shard, grids, options in [
        (tiny_model(layers=1), with_fsdp_and_tensor_parallelism(square), [None, "rows"], {}),
        (mixture, on_mesh(line, 0), [None], {"gpu_copy": True}),
        (mixture, on_mesh(square, 0, 1), ["groups"], {"sender": 2}),
        (family_model("qwen3_vl_moe"), zero(3), ["groups"], {}),  # whose names depend on its shapes
        (odd, on_mesh(square, None, -1), [None, "groups", "rows"], {"gpu_copy": True}),
        (odd, on_mesh(three, 0), [None, "rows"], {"gpu_copy": True}),
        (large, zero(3), ["rows"], {}),  # a row lies across two blocks
    ]:
        for grid in grids:
            assert_as_one_process(whole, shard, grid, **options)


def mishaps(rank, folder):
    mesh = DeviceMesh("cpu", [0, 1, 2, 3])
    with mock.patch.object(link, "_has_gloo", lambda: False):  # as in a run on NCCL alone
        sharded, single = Versions("groups", gpu_copy=True), Versions("groups")
        whole = {"a.weight": torch.randn(64, 64, generator=torch.Generator().manual_seed(0))}

        def step(seed, shard=on_mesh(mesh, 0)):  # noqa: B008
            train(whole, seed)
            assert sharded.write(sharded.take(shard(whole))) == single.write(single.take(whole))

        step(0)
    with mock.patch("cuda_ops.grid_diff", side_effect=torch.OutOfMemoryError) if rank == 2 else ExitStack():
        step(1)
        step(2)
    step(3, on_mesh(mesh, 1))
    step(4)

    broken = mock.patch("pulse_p2p.weights.ranks.copy.values_of", side_effect=OSError("its disk"))
    with broken if rank == 1 else ExitStack(), pytest.raises(MachineError, match=r"Rank 1 failed.*its disk"):
        step(5)
    step(6)
    with pytest.raises(InputError if rank == 2 else MachineError, match="Expected a torch module"):
        sharded.take(None if rank == 2 else on_mesh(mesh, 0)(whole))
    with pytest.raises(InputError, match="Expected a torch module") if rank == 0 else ExitStack():
        sharded.take(on_mesh(mesh, 0)(whole) if rank else None)
    step(7)
    with pytest.raises(InputError, match="rank must be below 4"):
        pulse_p2p.Publisher(folder / "unused", LOOPBACK, rank=RANKS)
    with pytest.raises(
        MachineError if rank else InputError, match=r"a\.weight is sharded in a way that cannot be read"
    ):
        sharded.take({"a.weight": DTensor.from_local(whole["a.weight"], mesh, [Partial()])})

    if rank == 0:
        sharded.author.replica.tensor(sharded.author.replica.layout.specs["a.weight"])[5] ^= 1
    capture = sharded.take(on_mesh(mesh, 0)(whole))
    with pytest.raises(MachineError, match="damaged") if rank == 0 else ExitStack():
        sharded.write(capture)
    written = sharded.write(sharded.take(on_mesh(mesh, 0)(whole)))
    assert rank or written[0] == single.author.last.manifest.digest


def dying(rank, folder, victim, is_midway):
    model = fully_shard(tiny_model())
    with pulse_p2p.Publisher(folder / "trainer", LOOPBACK, torch.bfloat16) as publisher:
        publisher.publish(model, 0).result(LONG)
        (folder / f"published {rank}").touch()
        if rank == victim:  # after a barrier of gloo's, it could die while others are still inside that
            eventually(lambda: len(list(folder.glob("published *"))) == RANKS)
            Holder.more = lambda _: os._exit(9)
            is_midway or os._exit(9)
        with pytest.raises(MachineError, match=f"Rank {victim} has died"):
            publisher.publish(model, 1)
        if rank == 0:
            with pytest.raises(MachineError, match="Step 1 was not published"):
                publisher.generate([1, 2])
    # Until all have failed, so that none is freed by another's end.
    (folder / f"failed {rank}").touch()
    eventually(lambda: len(list(folder.glob("failed *"))) == RANKS - 1)


if __name__ == "__main__":
    run(
        {
            "patches": patches,
            "mishaps": mishaps,
            "a rank before the step": partial(dying, victim=3, is_midway=False),
            "a rank in the step": partial(dying, victim=1, is_midway=True),
            "the sender in the step": partial(dying, victim=0, is_midway=True),
        }
    )
