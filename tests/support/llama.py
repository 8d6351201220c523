"""A tiny model of each kind that llama.cpp serves, and an engine that follows it on a swarm in memory."""

import copy
from contextlib import AbstractContextManager

import torch
import transformers
from safetensors.torch import load_file, save_file

from pulse_p2p.engines.catalog import make_engine
from pulse_p2p.nodes.volunteer.updater import Updater
from tests.support.batching import row, run
from tests.support.families import EXPERTS, TEXT, nudge
from tests.support.grid import Grid
from tests.support.memory import Swarm
from tests.support.models import tiny_tokenizer


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0} | more}


FIRST = {"original_max_position_embeddings": 32}
MIXTURE = TEXT | EXPERTS | {"num_experts": 4, "norm_topk_prob": True}
KINDS = {
    "llama": TEXT
    | {"attention_bias": True, "mlp_bias": True}
    | rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **FIRST),
    "qwen2": TEXT | {"tie_word_embeddings": True} | rope("yarn", **FIRST),
    "qwen3": TEXT | {"head_dim": 32, "intermediate_size": 80} | rope("linear"),  # 80 is not on the grid
    "qwen3_moe": MIXTURE,
}
# They come and go, two share a prompt, and the longest passes the first context.
ROWS = {row(3, 20): 0, row(30, 5, 1): 0, row(62, 12, 5): 3, row(62, 8, 6, first=5): 3, row(100, 6, 7): 9}


def model_of(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(KINDS.get(family, TEXT)) | settings)
    nudge(model := transformers.AutoModelForCausalLM.from_config(config).eval(), 1.0, lambda t: t.ndim == 1)
    return model


class Followed(AbstractContextManager):
    def __init__(self, folder, model, dtype=torch.bfloat16, *, grid=True, is_fused=False, by_rows=False):
        self.folder, self.model, self._dtype, self._is_fused = folder, model, dtype, is_fused
        routers = [name for name in model.state_dict() if name.endswith("mlp.gate.weight")]
        self.swarm, self.engine = (
            Swarm(grid=Grid(routers, by_rows) if grid else None),
            make_engine("llama.cpp", "cpu"),
        )
        tiny_tokenizer().save_pretrained(folder)
        self.publish()
        self.peer = self.swarm.add("a", "trainer")
        self.updater = Updater(self.engine, self.peer.writer, lambda: None)

    def __exit__(self, *_):
        self.engine.close()

    def publish(self):
        self.model.save_pretrained(self.folder, save_original_format=not self._is_fused)
        weights = {
            name: each.to(self._dtype) for name, each in load_file(self.folder / "model.safetensors").items()
        }
        files = {path.name: path.read_bytes() for path in self.folder.glob("*.json")}
        self.swarm.publish(weights, files=files)

    def update(self):
        self.swarm.settle()
        return self.updater.update()["via"]

    def reference(self):
        """transformers in fp32, on the weights that the newest version stands for."""
        save_file(self.swarm.published[max(self.swarm.published)], self.folder / "model.safetensors")
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32).eval()

    def draw(self, rows=ROWS, **options):
        return run(self.engine._batcher, rows, **options)
