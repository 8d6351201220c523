"""A trainer and a volunteer with any engine. Unless a real one is named, "vllm" is a stand-in."""

import copy
import os
import shlex
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from cuda_ops.changes import as_bits
from pulse_p2p.engines.catalog import SERVERS, make_engine
from pulse_p2p.engines.fit import LLAMA
from pulse_p2p.nodes.trainer.publisher import parts_of
from tests.support import forks
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.nodes import LONG, eventually

PROMPT = list(range(40, 72))  # long enough to fill a block of a prefix cache
NOISE = 0.1  # nats between bf16 and fp32


def standin_environment(folder):
    """Like a virtual environment that has vLLM."""
    (python := folder / "environment" / "bin" / "python").parent.mkdir(parents=True, exist_ok=True)
    path = shlex.quote(str(Path(__file__).with_name("standins")))
    command = shlex.join([*forks.prefix("torch"), sys.executable])
    python.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH":{path} exec {command} "$@"\n')
    python.chmod(0o755)
    return python.parents[1]


def real_engine(config):
    """The installed engine that pytest's options name, if they do."""
    name, python, device, arguments = (
        config.getoption(option) for option in ("engine", "engine_python", "engine_device", "engine_args")
    )
    return python and SimpleNamespace(
        name=name, python=python.absolute(), device=device, arguments=arguments or ""
    )


def model(*, layers=2, tied=True):
    """With heads of a size that GPU kernels take."""
    return tiny_model(layers=layers, tied=tied, width=256, spread=0.04).bfloat16()


@torch.no_grad()
def step(trainer, seed):
    """Changes 2% of the weights, by enough to show in any log-probabilities."""
    random = torch.Generator().manual_seed(seed)
    for tensor in trainer.parameters():
        chosen = torch.rand(tensor.shape, generator=random) < 0.02
        tensor[chosen] = (0.08 * torch.randn(int(chosen.sum()), generator=random)).to(tensor.dtype)
    return trainer


def adapted(trainer, seed=0, **settings):
    """With a LoRA adapter that shows in any log-probabilities."""
    import peft

    settings = {"r": 20, "lora_alpha": 30, "target_modules": ["q_proj", "v_proj", "down_proj"]} | settings
    return adapter_step(peft.get_peft_model(trainer, peft.LoraConfig(**settings)).eval(), seed)


@torch.no_grad()
def adapter_step(trainer, seed):
    random = torch.Generator().manual_seed(seed)
    for tensor in (tensor for tensor in trainer.parameters() if tensor.requires_grad):
        chosen = torch.rand(tensor.shape, generator=random) < 0.3
        tensor[chosen] = (0.08 * torch.randn(int(chosen.sum()), generator=random)).to(tensor.dtype)
    return trainer


class Rig:
    def __init__(self, nodes, name, arguments="", real=None, **options):
        self.patience = 10 * LONG if real else LONG
        self.is_server = name in SERVERS
        self.is_llama = name == LLAMA
        if not self.is_server:
            self.engine = make_engine(name)
        elif real:
            self.engine = make_engine(name, real.device, None, real.python, f"{real.arguments} {arguments}")
        else:
            environment, arguments = (
                standin_environment(nodes.folder),
                f"--tensor-parallel-size 2 {arguments}",
            )
            self.engine = make_engine(name, "cpu", None, environment, arguments)
        self.publisher = nodes.publisher(files=tiny_tokenizer(), merge=False)
        self.node = nodes.volunteer(self.publisher.invite, "a", self.engine, **options)
        self.folder = nodes.folder / "a" / "engine"
        if self.is_server and not real:  # the tokens of a stand-in cannot be replayed
            self.publisher.approve(self.node.id)

    @property
    def worker(self):
        """The volunteer, as the trainer's scheduler knows it."""
        return parts_of(self.publisher).gateway.dispatcher.scheduler.workers[self.node.id]

    def publish(self, weights):
        self.publisher.publish(weights).result(LONG)
        self.trainer = weights
        return self.serving()

    def serving(self):
        def is_serving():
            assert not self.node.volunteer.error
            return (
                [v.version for v in self.publisher.volunteers]
                == [self.engine.version]
                == [self.publisher.version]
            )

        eventually(is_serving, self.patience)
        return self

    def error(self):
        return str(eventually(lambda: self.node.volunteer.error, self.patience))

    def generate(self, prompts=(PROMPT,), **options):
        return self.publisher.generate(
            list(prompts), **{"max_tokens": 12, "seed": 1, "timeout": LONG} | options
        )

    def expected(self, rollout, temperature=1.0):
        """The log-probabilities of all tokens at each place, by transformers in fp32."""
        if hasattr(self.trainer, "peft_config"):
            cold = copy.deepcopy(self.trainer).float()
        else:
            cold = transformers.LlamaForCausalLM(self.trainer.config).float().eval()
            cold.load_state_dict(self.trainer.state_dict())
        with torch.no_grad():
            logits = cold(torch.tensor([[*rollout.prompt_ids, *rollout.token_ids]])).logits
        return (logits[0, len(rollout.prompt_ids) - 1 : -1] / temperature).log_softmax(-1)

    def gap(self, rollout, temperature=1.0):
        expected = self.expected(rollout, temperature)[range(len(rollout.token_ids)), rollout.token_ids]
        return (expected - torch.tensor(rollout.logprobs)).abs().max().item()

    def assert_right(self):
        for rollout in self.generate(n=2):
            assert rollout.version == self.publisher.version
            assert self.gap(rollout) < NOISE

    def assert_as_a_cold_start(self):
        """Bit for bit. A server is killed for it, and has to come back by itself."""
        if self.is_server:
            updated, pid = self.engine.server.checksums(), self.engine.process.pid
            os.kill(pid, signal.SIGKILL)
            eventually(lambda: (process := self.engine.process) and process.pid != pid, self.patience)
            assert self.serving().engine.server.checksums() == updated
        elif self.is_llama:
            updated, pid = self.engine.process.call("sums"), self.engine.process.pid
            os.kill(pid, signal.SIGKILL)
            eventually(lambda: (process := self.engine.process) and process.pid != pid, self.patience)
            assert self.serving().engine.process.call("sums") == updated
        else:
            for name, tensor in self.engine.loaded.model.state_dict().items():
                assert torch.equal(as_bits(tensor.cpu()), as_bits(self.trainer.state_dict()[name]))

    def vias(self):
        """How the engine has taken versions since the last call."""
        found = [event["via"] for event in self.node.events]
        self.node.events.clear()
        return found

    def fault(self, word):
        (self.folder / "fault").write_text(word)

    def notes(self):
        """How a stand-in has loaded weights since the last call."""
        words = path.read_text().split() if (path := self.folder / "notes").exists() else []
        path.unlink(missing_ok=True)
        return words
