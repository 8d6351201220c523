"""The transformers engine."""

import logging
from collections.abc import Iterator

import jinja2
import torch

from pulse_p2p.engines import hf_loading
from pulse_p2p.engines.base import Chat, Prompt, Request, Started, Supply, Token
from pulse_p2p.engines.hf_decoder import Decoder
from pulse_p2p.engines.sampling import Transcript, sample
from pulse_p2p.errors import EngineError, InputError, LayoutChanged, WaitTimeout
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_CONTEXT_TOKENS = 4
_DEFAULT_CONTEXT = 2048  # for a config that states none


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = plain(str(error).partition("\n")[0], 160)
        raise EngineError(
            f"The device '{plain(name)}' cannot be used ({reason}). Try --device cpu."
        ) from None
    return device


class TransformersEngine:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.version = 0
        self.loaded: hf_loading.Loaded | None = None
        self._built_from: object = None

    def sync(self, supply: Supply) -> None:
        if self._scatter(supply):
            return
        with supply.frozen() as (info, replica):
            self.version, self.loaded = 0, None  # frees the device for the new model
            self.loaded, self._built_from = hf_loading.load(info, replica, self.device), _recipe(info)
            if self.loaded.sparse:
                supply.update(self.loaded.model)  # from here on, the follower keeps its changes
            else:
                log.info("transformers rearranges this model's tensors, so each version is loaded in full.")
            self.version = info.version

    def _scatter(self, supply: Supply) -> bool:
        if (
            not (self.version and self.loaded and self.loaded.sparse)
            or _recipe(supply.newest) != self._built_from
        ):
            return False
        try:
            version = supply.update(self.loaded.model)
        except LayoutChanged:
            return False
        except WaitTimeout:
            self.version = self.version if supply.is_sound(self.loaded.model) else 0
            raise
        except RuntimeError as error:
            log.warning("An update failed halfway (%s); loading the model again.", plain(error))
            version = 0
        # A version with another config may have arrived since the check above.
        self.version = version if _recipe(supply.newest) == self._built_from else 0
        return self.version > 0

    def generate(self, request: Request) -> Iterator[Started | Token]:
        if self.loaded is None or not self.version:
            raise EngineError("The engine holds no whole version.")
        prompts = [_encode(self.loaded, prompt) for prompt in request.prompts]
        budgets = [_budget(self.loaded, ids, request.max_tokens) for ids in prompts]
        yield Started(self.version, prompts)
        generator = torch.Generator(self.device)
        if request.seed is None:
            generator.seed()
        else:
            generator.manual_seed(request.seed % (1 << 64))
        for place, (ids, budget) in enumerate(zip(prompts, budgets, strict=True)):
            yield from _complete(self.loaded, request, place, ids, budget, generator)


def _recipe(info: VersionInfo | None) -> object:
    """When this changes, so may the module."""
    return info and (info.manifest.layout, info.manifest.files)


def _encode(loaded: hf_loading.Loaded, prompt: Prompt) -> list[int]:
    tokenizer = loaded.tokenizer
    if isinstance(prompt, list):
        ids = prompt
    elif tokenizer is None:
        raise InputError("This swarm has no tokenizer. Send the prompt as token ids.")
    elif not isinstance(prompt, Chat):
        ids = tokenizer(prompt)["input_ids"]
    elif not tokenizer.chat_template:
        raise InputError("This model has no chat template. Use /v1/completions.")
    else:
        try:
            ids = tokenizer.apply_chat_template(
                prompt.messages, add_generation_prompt=True, return_dict=False
            )
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template refuses these messages: {plain(error)}") from None
    vocabulary = loaded.model.get_input_embeddings().num_embeddings
    if not ids or not all(0 <= token < vocabulary for token in ids):
        raise InputError(f"A prompt needs at least one token, and each token id must be below {vocabulary}.")
    return list(ids)


def _budget(loaded: hf_loading.Loaded, ids: list[int], max_tokens: int | None) -> int:
    context = getattr(loaded.model.config, "max_position_embeddings", None) or _DEFAULT_CONTEXT
    if len(ids) + (max_tokens or 1) > context:
        raise InputError(
            f"{len(ids)} prompt tokens and {max_tokens or 1} more exceed the model's context of {context}."
        )
    return max_tokens or context - len(ids)


@torch.inference_mode()
def _complete(
    loaded: hf_loading.Loaded,
    request: Request,
    place: int,
    ids: list[int],
    budget: int,
    generator: torch.Generator,
) -> Iterator[Token]:
    def decode(tokens: list[int], special: bool = False) -> str:
        if loaded.tokenizer is None:
            return ""
        return loaded.tokenizer.decode(
            tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    context = [] if isinstance(request.prompts[place], Chat) else ids[-_CONTEXT_TOKENS:]
    live = {row: Transcript(decode, context, request.stop) for row in range(request.n)}
    inputs = torch.tensor([ids] * request.n, device=generator.device)
    decoder = Decoder(loaded.model)
    for step in range(1, budget + 1):
        tokens, logprobs = sample(decoder.next_logits(inputs), request, generator)
        top = logprobs.topk(min(request.top_logprobs, logprobs.shape[-1]))
        for row, transcript in list(live.items()):
            token = int(tokens[row])
            ended = token in loaded.end_tokens
            text = transcript.add(None if ended else token, last=ended or step == budget)
            reason = "stop" if ended or transcript.stopped else "length" if step == budget else None
            pieces = [decode([other], special=True) for other in top.indices[row].tolist()]
            alternatives = list(zip(pieces, top.values[row].tolist(), strict=True))
            choice, logprob = place * request.n + row, float(logprobs[row, token])
            yield Token(choice, token, decode([token], special=True), logprob, alternatives, text, reason)
            if reason:
                del live[row]
        if not live:
            return
        inputs = tokens[:, None]
