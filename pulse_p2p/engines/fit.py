"""Whether a swarm's model fits an engine on this machine, from its manifest alone, and what would help."""

from dataclasses import dataclass

from pulse_p2p.engines.cards import LEAST_SPARE, Card, all_sizes
from pulse_p2p.engines.interface import Engine
from pulse_p2p.engines.llama.device import INSTALL
from pulse_p2p.engines.llama.plan import FAMILIES, check_family
from pulse_p2p.errors import EngineError, Unservable
from pulse_p2p.machine import more_memory
from pulse_p2p.records.budget import LEAST_MEMORY
from pulse_p2p.records.layout import GROUP
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.text import counted, size

LLAMA = "llama.cpp"
_FIRST_WITH_BF16 = 8  # of NVIDIA's compute capabilities: the RTX 30 series and the A100
_CODE_BYTES = (GROUP + 2) / GROUP
_CARD_SHARE, _HOST_SHARE = 0.8, 0.5  # of what is left, for the attention cache
_USEFUL_CONTEXT = 2048  # with room for less, an engine is chosen only if no other fits
_JOIN = "help with `pulse join`, which passes the weights on"


class TooLarge(Unservable):
    """For this machine, whatever else it runs."""

    fits_with_int8 = False  # on a swarm that is not yet on the grid


@dataclass(frozen=True)
class Fit:
    card: int  # bytes of weights on each card
    host: int  # that the engine takes there
    context: int | None  # about; unknown for a model that does not state its shape

    def is_cramped(self, manifest: Manifest) -> bool:
        return self.context is not None and self.context < min(_USEFUL_CONTEXT, manifest.run.context)

    def words(self) -> str:
        takes = f"{size(self.card)} of GPU memory" if self.card else f"{size(self.host)} of memory"
        context = (
            "" if self.context is None else f", and has room for a context of about {self.context:,} tokens"
        )
        return f"takes {takes} for this model{context}"


def fit(engine: Engine, manifest: Manifest, memory: int, *, has_served: bool = False) -> Fit:
    """`memory` is what the host has free. Once an engine has served, it may be what fills the cards."""
    hardware, run, is_on_host = engine.hardware, manifest.run, _is_on_host(engine)
    weights, beside = _weights(engine.name, manifest, is_on_host)
    card = int(hardware.weights(weights)) if hardware.cards or not is_on_host else 0
    host = weights + LEAST_SPARE if is_on_host else beside
    needed = card + hardware.spare
    _check_cards(engine, manifest, needed, weights, has_served=has_served)
    _check_memory(engine, manifest, host + LEAST_MEMORY, memory)
    rooms = [_CARD_SHARE * (each.free - needed) * len(hardware.cards) for each in hardware.cards]
    rooms += [_HOST_SHARE * (memory - host + LEAST_SPARE)] * is_on_host
    if has_served or not (rooms and run.token_bytes and run.context):
        return Fit(card, host, None)
    tokens = int(min(rooms)) // run.token_bytes
    unit = 10 ** max(len(str(tokens)) - 2, 0)  # two figures
    return Fit(card, host, min(tokens // unit * unit, run.context))


def _is_on_host(engine: Engine) -> bool:
    return engine.device_name in ("cpu", "mps") or engine.hardware.is_shared


def _check_cards(engine: Engine, manifest: Manifest, needed: int, weights: int, *, has_served: bool) -> None:
    cards, dtype = engine.hardware.cards, engine.hardware.dtype or manifest.run.dtype
    needs = f"With {engine.name}, this swarm's model needs at least {size(needed)} of GPU memory"
    needs += f" on each of {counted(len(cards), 'card')}" * (len(cards) > 1)
    for card in cards:
        if card.total < needed:
            others = _other_cards(needed, weights, card) if engine.name != LLAMA else []
            cause = f"{needs}, and the {card.name} has {size(card.total)}."
            raise _too_large(cause, others, engine, manifest, card.total)
        if dtype == "BF16" and card.generation and card.generation < _FIRST_WITH_BF16:
            cause = (
                f"This swarm's model is in bf16, which {engine.name} cannot compute in on the {card.name}."
            )
            raise _too_large(cause, ["ask the trainer to publish fp16"], engine, manifest, card.total)
    if not has_served and (busy := next((card for card in cards if card.free < needed), None)):
        raise EngineError(
            f"{needs}, and the {busy.name} has {size(busy.free)} free. Close what else uses the card."
        )


def _check_memory(engine: Engine, manifest: Manifest, needed: int, memory: int) -> None:
    if needed <= memory:
        return
    cause = f"With {engine.name}, this swarm's model needs {size(needed)} of memory"
    cause += f" on {engine.device_name}, and {size(memory)} is free."
    remedies = [_lower(remedy)] if (remedy := more_memory(needed)) else []
    raise _too_large(cause, remedies, engine, manifest, memory - LEAST_MEMORY if _is_on_host(engine) else 0)


def _weights(name: str, manifest: Manifest, is_on_host: bool, *, with_int8: bool = False) -> tuple[int, int]:
    """The bytes on the engine's device, and those that stay on the host beside a card."""
    run = manifest.run
    if name != LLAMA:
        return manifest.unpacked_bytes if name == "transformers" else manifest.engine_bytes, 0
    if run.family:
        check_family(run.family)
    whole = manifest.model_bytes if run.group else manifest.engine_bytes
    whole = int(_CODE_BYTES * run.weights) if with_int8 else whole
    embedding = whole * run.embedding // max(run.weights, 1)
    whole += embedding * run.is_tied  # it holds the head apart
    return (whole, 0) if is_on_host else (whole - embedding, embedding)


def _too_large(cause: str, remedies: list[str], engine: Engine, manifest: Manifest, room: int) -> TooLarge:
    """With the further remedies that would work. `room` is what llama.cpp would have."""
    run, is_on_host, fits_with_int8 = manifest.run, _is_on_host(engine), False
    if run.family in FAMILIES and not run.unpacked_bytes:
        now, then = (
            _weights(LLAMA, manifest, is_on_host, with_int8=each)[0] + LEAST_SPARE for each in (False, True)
        )
        own = LEAST_MEMORY * is_on_host  # the node's, as in the cause
        if engine.name != LLAMA and now <= room:
            cause += f" With llama.cpp it would need {size(now + own)}."
            remedies = [f"{_lower(INSTALL)}, and give --engine llama.cpp", *remedies]
        elif fits_with_int8 := not run.group and then <= room:
            how = "a new swarm with --quantize int8" if manifest.served_bytes else "--quantize int8"
            asking = f"ask the trainer for {how}, with which llama.cpp needs {size(then + own)}"
            remedies = [*remedies, asking]
    remedy = "; or ".join([*remedies, _JOIN])
    error = TooLarge(f"{cause} {remedy[0].upper()}{remedy[1:]}.")
    error.fits_with_int8 = fits_with_int8
    return error


def _lower(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def _other_cards(needed: int, weights: int, own: Card) -> list[str]:
    sizes = all_sizes()
    if larger := [number for number, total in enumerate(sizes) if total >= needed]:
        return [f"give --device cuda:{larger[0]}"]
    count = 1 << len(sizes).bit_length() >> 1  # the most cards that are a power of two
    if count > 1 and weights / count + LEAST_SPARE <= min(sizes) >= own.total:
        return [f"split it with --engine vllm --engine-args '--tensor-parallel-size {count}'"]
    return []
