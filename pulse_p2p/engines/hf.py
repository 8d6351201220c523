"""The transformers engine."""

import logging
import math
from collections import defaultdict
from collections.abc import Container, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import torch

from pulse_p2p.engines.base import Supply
from pulse_p2p.engines.hf_decoder import Decoder, batch_key, check_decodable, rope_switch
from pulse_p2p.engines.hf_loading import Loaded, load, recipe
from pulse_p2p.engines.loadable import check_family, check_version
from pulse_p2p.engines.sampling import log_probabilities, sample
from pulse_p2p.errors import EngineError, LayoutChanged, WaitTimeout
from pulse_p2p.machine import free_memory
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Part, Row, Sampling
from pulse_p2p.text import plain
from pulse_p2p.weights.feed import replica_tensor

log = logging.getLogger(__name__)

_SHAPE = ("num_hidden_layers", "hidden_size", "num_attention_heads")
_PROMPT_WEIGHT = 4  # reading a prompt also holds one layer's activations for all of it
_BATCH_SIZE = 32  # on a CPU, larger batches gain little


def choose_device(name: str | None, flag: str = "--device") -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = plain(str(error).partition("\n")[0], 160)
        raise EngineError(f"The device '{plain(name)}' cannot be used ({reason}). Try {flag} cpu.") from None
    return device


@dataclass
class _Going:
    """A row that has not ended."""

    number: int
    sampling: Sampling
    dice: Random
    tokens: list[int]  # with its prompt
    drawn: int = 0


class TransformersEngine:
    name = "transformers"

    def __init__(self, device: torch.device, batch_size: int | None = None) -> None:
        self.device, self.batch_size = device, batch_size or _BATCH_SIZE
        self.device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        # On recent cards torch prefers cuDNN, which builds a graph for each shape. Every token is a new one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.version = 0
        self.loaded: Loaded | None = None
        self.built_from: VersionInfo | None = None

    def admit(self, info: VersionInfo) -> None:
        check_family(info)
        check_decodable(info.files())

    def sync(self, supply: Supply) -> dict[str, object]:
        if via := self._update(supply):
            return {"via": via}
        with supply.frozen() as (info, replica):
            self.admit(info)
            check_version(info)
            self.version, self.loaded = 0, None  # frees the device for the new model
            self.loaded, self.built_from = load(info, partial(replica_tensor, replica), self.device), info
            if self.loaded.sparse:
                supply.update(self.loaded.model)  # from here on, the follower keeps its changes
                supply.upload_ahead(self.device)
            else:
                log.info("transformers rearranges this model's tensors, so each version is loaded in full.")
            self.version = info.version
        return {"via": "start"}

    def close(self) -> None:
        """It waits for nothing."""

    def _update(self, supply: Supply) -> str | None:
        """How the module was brought up to date in place, if it was."""
        if not (self.version and self.loaded and self.loaded.sparse):
            return None
        if recipe(supply.newest) != recipe(self.built_from):
            return None
        try:
            version = supply.scatter(self.loaded.model)
            via, version = ("sparse", version) if version else ("reload", supply.update(self.loaded.model))
        except LayoutChanged:
            return None
        except WaitTimeout:
            self.version = self.version if supply.is_sound(self.loaded.model) else 0
            raise
        except RuntimeError as error:
            log.warning("An update failed halfway (%s); loading the model again.", plain(error))
            via, version = "", 0
        # A version with another config may have arrived since the check above.
        self.version = version if recipe(supply.newest) == recipe(self.built_from) else 0
        return via if self.version else None

    @torch.inference_mode()
    def generate(self, rows: Sequence[Row], dropped: Container[int]) -> Iterator[list[Part]]:
        if self.loaded is None or not self.version:
            raise EngineError("The engine holds no whole version.")
        waiting = [
            _Going(number, row.sampling, Random(row.seed), [*row.prompt]) for number, row in enumerate(rows)
        ]
        key = batch_key(self.loaded.model)
        while waiting := [each for each in waiting if each.number not in dropped]:
            first = min(key(len(each.tokens)) for each in waiting)
            batch = [each for each in waiting if key(len(each.tokens)) == first]
            waiting = [each for each in waiting if key(len(each.tokens)) != first]
            waiting += yield from self._run(self.loaded.model, batch, dropped)

    def _run(
        self, model: Any, live: list[_Going], dropped: Container[int]
    ) -> Generator[list[Part], None, list[_Going]]:
        """Returns the rows that have grown out of the batch, and must be read again."""
        room, decoder, switch = self._room(), Decoder(model), rope_switch(model)
        _check_room(room, len(live), max(len(each.tokens) for each in live) * _PROMPT_WEIGHT)
        logits = decoder.start([tuple(each.tokens) for each in live])
        outgrown: list[_Going] = []
        while True:
            parts = _draw(logits, live)
            going = [place for place, part in enumerate(parts) if not part.last]
            yield parts
            outgrown += [live[place] for place in going if len(live[place].tokens) == switch + 1]
            going = [n for n in going if live[n].number not in dropped and len(live[n].tokens) != switch + 1]
            if not going:
                return outgrown
            if len(going) < len(live):
                decoder.keep(going)
            live = [live[place] for place in going]
            _check_room(room, len(live), max(len(each.tokens) for each in live))
            logits = decoder.next_logits(
                torch.tensor([each.tokens[-1:] for each in live], device=self.device)
            )

    def _room(self) -> float:
        """Tokens that fit in the attention cache. A full GPU raises, but a full host kills the node."""
        assert self.loaded is not None
        config = self.loaded.model.config.get_text_config()
        if self.device.type != "cpu" or not all(hasattr(config, key) for key in _SHAPE):
            return math.inf
        layers, width, heads = (getattr(config, key) for key in _SHAPE)
        width = width * (getattr(config, "num_key_value_heads", None) or heads) // heads
        return free_memory() / 2 / (2 * layers * width * self.loaded.model.dtype.itemsize)


def _check_room(room: float, rows: int, length: int) -> None:
    if rows * length > room:
        raise EngineError(f"A batch of {rows} rollouts this long does not fit in this machine's memory.")


def _draw(logits: torch.Tensor, rows: list[_Going]) -> list[Part]:
    """Adds a token to each row. Rows that sample alike are done together."""
    groups: dict[Sampling, list[int]] = defaultdict(list)
    for place, row in enumerate(rows):
        groups[row.sampling].append(place)
    parts = [Part(row.number) for row in rows]
    for sampling, places in groups.items():
        own = logits if len(groups) == 1 else logits[places]
        tokens = sample(own, sampling, [rows[place].dice.random() for place in places])
        logprobs = log_probabilities(own, sampling)
        drawn = zip(places, tokens.tolist(), logprobs.gather(1, tokens[:, None]).tolist(), strict=True)
        for place, token, logprob in drawn:
            parts[place].tokens, parts[place].logprobs = [token], logprob
            rows[place].tokens.append(token)
            rows[place].drawn += 1
            parts[place].last = token in sampling.end_tokens or rows[place].drawn == sampling.max_tokens
        if sampling.top_logprobs:
            top = logprobs.topk(min(sampling.top_logprobs, logprobs.shape[-1]))
            for place, others, values in zip(places, top.indices.tolist(), top.values.tolist(), strict=True):
                parts[place].alternatives = [list(zip(others, values, strict=True))]
    return parts
