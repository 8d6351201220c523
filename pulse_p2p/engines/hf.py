"""The transformers engine."""

import logging
import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import partial
from random import Random

import torch

from pulse_p2p.engines.base import Supply
from pulse_p2p.engines.hf_decoder import Decoder
from pulse_p2p.engines.hf_loading import Loaded, load, recipe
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

    def sync(self, supply: Supply) -> dict[str, object]:
        if via := self._update(supply):
            return {"via": via}
        with supply.frozen() as (info, replica):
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
        live = [number for number in range(len(rows)) if number not in dropped]
        if not live:
            return
        room = self._room()
        _check_room(room, len(live), max(len(rows[number].prompt) for number in live) * _PROMPT_WEIGHT)
        decoder, dice = Decoder(self.loaded.model), [Random(row.seed) for row in rows]
        logits, step = decoder.start([rows[number].prompt for number in live]), 1
        while True:
            parts = _draw(logits, [(number, rows[number].sampling, dice[number]) for number in live], step)
            going = [(place, part.row, part.tokens[0]) for place, part in enumerate(parts) if not part.last]
            yield parts
            if not (going := [entry for entry in going if entry[1] not in dropped]):
                return
            places, numbers, tokens = map(list, zip(*going, strict=True))
            if numbers != live:
                decoder.keep(places)
            live, step = numbers, step + 1
            _check_room(room, len(live), step + max(len(rows[number].prompt) for number in live))
            logits = decoder.next_logits(torch.tensor(tokens, device=self.device)[:, None])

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


def _draw(logits: torch.Tensor, rows: list[tuple[int, Sampling, Random]], step: int) -> list[Part]:
    """A token for each row. Rows that sample alike are done together."""
    groups: dict[Sampling, list[int]] = defaultdict(list)
    for place, (_, sampling, _) in enumerate(rows):
        groups[sampling].append(place)
    parts = [Part(number) for number, _, _ in rows]
    for sampling, places in groups.items():
        own = logits if len(groups) == 1 else logits[places]
        tokens = sample(own, sampling, [rows[place][2].random() for place in places])
        logprobs = log_probabilities(own, sampling)
        drawn = zip(places, tokens.tolist(), logprobs.gather(1, tokens[:, None]).tolist(), strict=True)
        for place, token, logprob in drawn:
            parts[place].tokens, parts[place].logprobs = [token], logprob
            parts[place].last = token in sampling.end_tokens or step == sampling.max_tokens
        if sampling.top_logprobs:
            top = logprobs.topk(min(sampling.top_logprobs, logprobs.shape[-1]))
            for place, others, values in zip(places, top.indices.tolist(), top.values.tolist(), strict=True):
                parts[place].alternatives = [list(zip(others, values, strict=True))]
    return parts
