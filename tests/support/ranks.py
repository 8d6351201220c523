"""One rank of a two-rank run, for tests/integrations/test_trainers.py. Arguments: the rank and a folder."""

import sys
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from datasets import Dataset
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import pulse_p2p
from pulse_p2p.checkpoints.tensors import named_tensors
from pulse_p2p.integrations import ranks
from pulse_p2p.integrations.trl import PulseCallback
from tests.support.agent import agent_folder, agent_tokenizer, lookup, question, reports_a_three
from tests.support.models import grpo_trainer, tiny_model, train
from tests.support.nodes import LONG, LOOPBACK, Nodes, serving


def ddp():
    model = tiny_model()
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    return torch.nn.parallel.DistributedDataParallel(model)


def fsdp():
    model = tiny_model()
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def wait_through_heartbeats():
    """The result comes only after three, each of which restarts the other rank's time-out."""
    future, broadcast, said = Future(), ranks.broadcast, []

    def counted(value, sender):
        said.append(broadcast(value, sender))
        if said == [None] * 3:
            future.set_result("rollouts")
        return said[-1]

    with mock.patch.multiple(ranks, broadcast=counted, _HEARTBEAT_SECONDS=0.01):
        assert ranks.broadcast_outcome(lambda: future, 0) == "rollouts"
    assert said == [None, None, None, "rollouts"]


def main(rank, folder):
    dist.init_process_group(
        "gloo", f"file://{folder}/rendezvous", timedelta(seconds=LONG), world_size=2, rank=rank
    )
    wait_through_heartbeats()
    with Nodes(folder) as nodes:
        swarm = PulseCallback(folder / "trainer", LOOPBACK, merge=False)
        nodes.callback(swarm.publisher.close, 0)
        publisher = swarm.publisher
        volunteer = nodes.volunteer(publisher.invite, "a") if rank == 0 else None
        # A volunteer in this process must not load its model while another is being built.
        plain, models = tiny_model(), {"ddp": ddp(), "fsdp": fsdp()}
        for kind, model in models.items():
            for step in range(2):
                train(model, 2 * step + rank, 1e-3)
                version = publisher.publish(model, step).result(LONG)
                serving(publisher, *[volunteer] * (rank == 0))
            tensors = named_tensors(model, sharded=True)
            whole = {
                n: (t.full_tensor() if isinstance(t, DTensor) else t).detach().bfloat16()
                for n, t in tensors.items()
            }
            if volunteer:
                volunteer.follower.wait(version, LONG)
                volunteer.follower.export(folder / kind)
                save_file(whole, folder / f"{kind}.safetensors")
        if volunteer:
            with pytest.raises(pulse_p2p.InputError, match="step must be"):
                publisher.publish(model, -1)
        else:
            publisher.publish(model, -1)  # returns, although the sender fails
            with pytest.raises(pulse_p2p.InputError, match="Only rank 0"):
                publisher.generate("a")

        def reward(prompts, completion_ids, policy_version, **_):
            print(rank, *policy_version, flush=True)
            return [float(sum(ids) % 5) for ids in completion_ids]

        prompts = Dataset.from_list([{"prompt": "ab" * n} for n in range(1, 9)])
        grpo_trainer(swarm, plain, prompts, reward, folder / "trl", ddp_backend="gloo").train()

        # Only rank 0's episodes have a second turn.
        agent = transformers.AutoModelForCausalLM.from_pretrained(agent_folder())
        tasks = Dataset.from_list([{"prompt": question("red")}] * 8)
        settings = {"processor": agent_tokenizer(), "tools": [lookup], "max_completion_length": 50}
        trainer = grpo_trainer(
            swarm, agent, tasks, reports_a_three, folder / "agent", ddp_backend="gloo", **settings
        )
        trainer.max_tool_calling_iterations = 1 - rank
        trainer.train()
        assert trainer.state.log_history[-1]["tools/call_frequency"] == pytest.approx(0.5, abs=0.2)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
