"""The stand-in server's model: a Llama with fused and sharded weights, and a prefix cache.

It exists for what a real engine cannot be made to do on demand. `--quirk` makes its loader behave like that
of an awkward model. A word in the file `fault`, beside the model folder, makes one thing go wrong once.
"""

import json
import os
import re
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

sys.modules["pulse_p2p"] = None  # an engine's environment does not have it
torch.set_grad_enabled(False)
torch.set_num_threads(1)

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Rank(torch.nn.Module):
    def __init__(self, engine, rank):
        super().__init__()
        self.engine, self.rank, self.is_packed, self.is_cold = engine, rank, False, True
        config, ranks = engine.config, engine.options.tensor_parallel_size
        width, inner, vocabulary = (
            config["hidden_size"],
            config["intermediate_size"] // ranks,
            config["vocab_size"],
        )
        shapes = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,)}
        shapes |= {} if config["tie_word_embeddings"] else {"lm_head": (vocabulary, width)}
        for layer in range(config["num_hidden_layers"]):
            own = {
                "input_layernorm": (width,),
                "self_attn.qkv_proj": (3 * width // ranks, width),
                "self_attn.o_proj": (width, width // ranks),
                "post_attention_layernorm": (width,),
                "mlp.gate_up_proj": (2 * inner, width),
                "mlp.down_proj": (width, inner),
            }
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
        dtype = getattr(torch, engine.options.dtype)
        self.tensors = {f"{name}.weight": torch.ones(shape, dtype=dtype) for name, shape in shapes.items()}

    def load_weights(self, weights):
        weights, engine, loaded = dict(weights), self.engine, set()
        ranks, quirk = engine.options.tensor_parallel_size, engine.options.quirk
        if quirk == "crashes" and not self.is_cold:
            os._exit(1)
        for name, tensor in weights.items():
            target, place = name, None
            for fused, parts in FUSED.items():
                if (part := name.split(".")[-2]) in parts:
                    target, place = name.replace(part, fused), (parts.index(part), len(parts))
            if target not in self.tensors:
                if name != "lm_head.weight":
                    raise ValueError(f"There is no module or parameter named {name!r}")
                continue
            halves = (re.sub("(gate|up)_proj", half, name) for half in FUSED["gate_up_proj"])
            if self.is_packed or (quirk == "pairs" and not all(half in weights for half in halves)):
                continue
            into = self.tensors[target]
            if place:
                into, tensor = into.chunk(place[1])[place[0]], tensor.chunk(ranks)[self.rank]
            elif "_proj" in name:
                tensor = tensor.chunk(ranks, 1)[self.rank]
            if quirk == "assigns" and name == "model.norm.weight":
                into[:] = tensor
            else:
                into.copy_(tensor)
            loaded.add(target)
            if self.rank == ranks - 1 and "layers.1" in name and engine.fault("halfway"):
                raise RuntimeError("CUDA out of memory")
        return loaded

    def load_whole(self, weights):
        self.is_packed, self.is_cold = False, True
        self.load_weights(weights)
        self.is_packed, self.is_cold = bool(self.engine.options.quantization), False
        for name, tensor in self.tensors.items() if self.is_packed else ():
            if "_proj" in name:
                step = tensor.abs().amax(1, keepdim=True) / 127
                tensor.copy_((tensor / step).round() * step)
        self.derived = self.tensors["model.layers.0.self_attn.o_proj.weight"].clone()


class Engine:
    def __init__(self, folder, options):
        self.folder, self.options = Path(folder), options
        self.config = json.loads((self.folder / "config.json").read_text())
        self.ranks = [Rank(self, rank) for rank in range(options.tensor_parallel_size)]
        self.cache, self.is_paused, self.label = {}, False, "default"
        self.load(folder)

    def load(self, folder):
        self.note("dense")
        for rank in self.ranks:
            rank.load_whole(load_file(Path(folder, "model.safetensors")).items())

    def note(self, word):
        with (self.folder.parent / "notes").open("a") as file:
            print(word, file=file)

    def fault(self, word):
        if is_due := (path := self.folder.parent / "fault").exists() and path.read_text() == word:
            path.unlink()
        return is_due

    def draw(self, prompt, salt, count):
        """Yields the log-probabilities before each token, which is always the likeliest."""
        if (key := (salt, tuple(prompt))) not in self.cache:
            self.cache[key] = self._forward(prompt, {})
        logits, past = self.cache[key]
        for _ in range(count):
            yield logits.log_softmax(-1)
            logits, past = self._forward([int(logits.argmax())], past)

    def _forward(self, tokens, past):
        config, past, linear = self.config, dict(past), torch.nn.functional.linear
        heads, shared = config["num_attention_heads"], self.ranks[0].tensors
        size, seen = config["hidden_size"] // heads, past[0][0].shape[1] if past else 0
        rates = config["rope_parameters"]["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        angles = torch.outer(torch.arange(seen, seen + len(tokens)).float(), rates).repeat(1, 2)

        def norm(x, name):
            return torch.nn.functional.rms_norm(x, x.shape[-1:], shared[name].float(), config["rms_norm_eps"])

        def split(x, name, count):
            shards = (linear(x, rank.tensors[name].float()).chunk(count, -1) for rank in self.ranks)
            return [torch.cat(parts, -1) for parts in zip(*shards, strict=True)]

        def summed(x, name):
            is_derived = self.options.quirk == "derived" and name == "model.layers.0.self_attn.o_proj.weight"
            shards = [rank.derived if is_derived else rank.tensors[name] for rank in self.ranks]
            return linear(x, torch.cat(shards, 1).float())

        def turn(x):
            low, high = x.chunk(2, -1)
            return x * angles.cos() + torch.cat([-high, low], -1) * angles.sin()

        x = shared["model.embed_tokens.weight"][tokens].float()
        for layer in range(config["num_hidden_layers"]):
            name = f"model.layers.{layer}.{{}}.weight".format
            parts = split(norm(x, name("input_layernorm")), name("self_attn.qkv_proj"), 3)
            query, key, value = (part.view(len(tokens), heads, size).transpose(0, 1) for part in parts)
            new = turn(key), value
            past[layer] = [torch.cat(pair, 1) for pair in zip(past[layer], new, strict=True)] if seen else new
            mixed = torch.nn.functional.scaled_dot_product_attention(
                turn(query), *past[layer], is_causal=not seen
            )
            x = x + summed(mixed.transpose(0, 1).flatten(1), name("self_attn.o_proj"))
            gate, up = split(norm(x, name("post_attention_layernorm")), name("mlp.gate_up_proj"), 2)
            x = x + summed(torch.nn.functional.silu(gate) * up, name("mlp.down_proj"))
        head = shared.get("lm_head.weight", shared["model.embed_tokens.weight"])
        return linear(norm(x[-1], "model.norm.weight"), head.float()), past
