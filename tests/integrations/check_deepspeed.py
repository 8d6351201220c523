"""The real DeepSpeed trains under ZeRO-3 on a CPU, and publishes. `scripts/check-deepspeed.sh` runs it."""

import copy
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.support import sharding
from tests.support.families import family_model
from tests.support.models import tiny_model
from tests.support.nodes import LONG, Nodes
from tests.support.weights import assert_same

pytestmark = pytest.mark.slow


def test_zero_3_gives_the_patches_of_one_process(tmp_path):
    """On three ranks, whose partitions cut groups and rows."""
    assert sharding.launch("train", tmp_path, sys.executable, __name__, 3) == [0] * 3


def train(rank, folder):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = (
        False  # or it would compile that; gloo does as well
    )

    # Small parameters stay gathered between steps, and the others do not.
    zero = {"stage": 3, "stage3_param_persistence_threshold": 100}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
    for name, whole in {"dense": tiny_model(), "mixture": family_model("qwen3_moe")}.items():
        model = copy.deepcopy(whole).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        pairs = [(sharding.Versions(grid), sharding.Versions(grid)) for grid in (None, "groups", "rows")]
        (folder / name).mkdir(exist_ok=True)
        with Nodes(folder / name) as nodes:
            publisher = nodes.publisher(name)
            for step in range(3):
                tokens = torch.randint(256, (1, 32), generator=torch.Generator().manual_seed(9 * step + rank))
                engine.backward(engine(input_ids=tokens, labels=tokens).loss)
                engine.step()
                written = [sharded.write(sharded.take(engine)) for sharded, _ in pairs]
                version = publisher.publish(engine, step).result(LONG)
                gathered = engine._zero3_consolidated_16bit_state_dict()
                if rank == 0:
                    whole.load_state_dict(gathered)
                    assert written == [single.write(single.take(whole)) for _, single in pairs]
                    assert all(chunks for _, chunks in written) == bool(step)
            if rank == 0:
                (follower := nodes.follower(publisher.invite, f"{name} follower")).wait(version, LONG)
                whole.bfloat16().save_pretrained(folder / f"{name} saved")
                saved, served = load_file(folder / f"{name} saved/model.safetensors"), nodes.weights(follower)
                assert_same({key: served[key] for key in saved}, saved)


if __name__ == "__main__":
    sharding.run({"train": train})
