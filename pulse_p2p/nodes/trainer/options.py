"""The options of `pulse publish`, `Publisher` and `PulseCallback`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Annotated, Any

from pulse_p2p.errors import InputError
from pulse_p2p.nodes.groups import Group, Option, above_zero, check_as, must_be
from pulse_p2p.nodes.options import HttpOptions, InPython, WeightsOptions
from pulse_p2p.records.mirror import WRITTEN, check_public, check_url
from pulse_p2p.records.run import checked_about

if TYPE_CHECKING:
    from torch import device, dtype
else:  # for `help` to show; importing torch takes seconds
    device, dtype = type("device", (), {"__module__": "torch"}), type("dtype", (), {"__module__": "torch"})

KEEP = "keep"  # in place of a dtype to cast to
INT8 = "int8"
NO_ROLLOUTS = "Rollouts do not go through a mirror, so drop --mirror-only, or ask a node's own --api."

_DType = dtype | str | None
_CODES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"}
_CODES |= {"bf16": "BF16", "fp16": "F16", "fp32": "F32", KEEP: KEEP}
_MOST_SECONDS = 60.0  # between versions; a 7B model's patch takes about half of that at 20 Mbit/s


def _code_of(given: object) -> str | None:
    """A dtype's name in a layout, or `KEEP`, from torch's dtype or a word for it."""
    return _CODES.get(str(given).removeprefix("torch."))


_a_cast = must_be("bf16, fp16, fp32 or keep", _code_of)
_a_float = must_be("fp32, bf16 or fp16", lambda given: _code_of(given) in ("F32", "BF16", "F16"))
_a_grid = must_be("int8 or none", lambda given: given in (INT8, "none"))
_a_fraction = must_be("above 0 and below 1", lambda given: isinstance(given, int | float) and 0 < given < 1)


class Content(Group):
    """What is published. A restart of the run keeps `dtype` and `about`."""

    dtype: Annotated[
        _DType, Option("bf16|fp16|fp32|keep", "Cast floating-point tensors to this, for this run.", _a_cast)
    ] = field(default=None, kw_only=False)
    quantize: Annotated[
        str | None, Option("int8|none", "Publish matrices as 8-bit codes, which is lossy.", _a_grid)
    ] = None
    about: Annotated[str | None, Option("TEXT", "What the run is and whom to contact.", checked_about)] = None
    files: Annotated[
        Any, Option("MODEL", "A folder or hub id with the config and tokenizer, if the weights have none.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantize == INT8 and self.cast in ("F32", "F64"):
            raise InputError(
                "The 8-bit grid is for weights that are served in bf16 or fp16. Change the dtype."
            )

    @property
    def cast(self) -> str | None:
        """`dtype` by its name in a layout, or `KEEP`."""
        return _code_of(self.dtype)


class ApiOptions(HttpOptions):
    api_timeout: Annotated[
        float | None,
        Option("SECONDS", "The longest that a request may go without a token. By default, 300.", above_zero),
    ] = 300.0
    max_staleness: Annotated[
        int | None, Option("VERSIONS", "How far behind a reply may be, unless the request says.", least=0)
    ] = None


class Guarding(Group):
    """How far volunteers are trusted. Where one is None, the home's last choice holds."""

    audit: Annotated[
        float | None,
        Option(
            "SHARE",
            "Replay at least this share of the rollouts, like 0.1. 0 switches the audit off.",
            least=0,
            most=1,
        ),
    ] = None
    audit_tolerance: Annotated[
        float | None, Option("NATS", "The mean error in a log-probability to put up with.", _a_fraction)
    ] = None
    audit_device: Annotated[
        device | str | None, Option("DEVICE", "By default, the GPU of training in this process, or cpu.")
    ] = None
    audit_dtype: Annotated[
        _DType, Option("fp32|bf16|fp16", "By default, fp32 on a CPU, and as published on a GPU.", _a_float)
    ] = None
    audit_margin: Annotated[
        float | None, Option("NATS", "The score of replayed tokens at which a rollout fails.", above_zero)
    ] = None
    audit_calibrate: Annotated[int, Option("TOKENS", "", least=0)] = 0  # accepted, and of no effect
    require_replay: Annotated[
        bool | None,
        Option(None, "Refuse even approved volunteers whose tokens cannot be replayed. It is remembered."),
    ] = None
    approve: Annotated[
        bool | None, Option(None, "Give prompts only to approved volunteers. It is remembered.")
    ] = None

    @property
    def protections(self) -> dict[str, Any]:
        """Those that were given, as a home stores them."""
        kinds: dict[str, Any] = {"approve": bool, "require_replay": bool, "audit_dtype": _code_of}
        kinds |= {"audit": float, "audit_tolerance": float, "audit_margin": float, "audit_device": str}
        return {
            name: kind(given) for name, kind in kinds.items() if (given := getattr(self, name)) is not None
        }


class Pacing(Group):
    merge: Annotated[bool, Option(None, "Wait for the swarm between versions, skipping to the newest.")] = (
        True
    )
    min_interval: Annotated[float, Option("SECONDS", "The least time between versions.", least=0)] = 0.0
    max_interval: Annotated[
        float | None, Option("SECONDS", "The longest to wait for the swarm. By default, 60.", least=0)
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.merge and (self.min_interval or self.max_interval):
            raise InputError(
                "Intervals need merging: without it every step is a version. Drop one or the other."
            )
        least, most = self.intervals
        if least > most:
            raise InputError(f"The minimum interval, {least:g} s, is above the maximum, {most:g} s.")

    @property
    def intervals(self) -> tuple[float, float]:
        """The least and the most seconds between versions."""
        least, most = self.min_interval or 0, self.max_interval
        return (least, max(least, _MOST_SECONDS) if most is None else most) if self.merge else (0, 0)


class PublishOptions(Content, ApiOptions, Guarding, Pacing, WeightsOptions):
    """Of `pulse publish`. The last base comes first by position, which gives `home`, `listen`, `dtype`."""

    public_mirror: Annotated[
        str | None, Option("URL", "Where anyone can read the mirror, for the invite to name.", check_public)
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mirror:
            check_as("--mirror, for a trainer,", lambda url: check_url(url, WRITTEN), self.mirror)
        elif self.mirror_only or self.public_mirror:
            flag = "--mirror-only" if self.mirror_only else "--public-mirror"
            raise InputError(f"{flag} needs a mirror to write to. Add --mirror URL.")
        if self.mirror_only and self.api is not None:
            raise InputError(f"--api needs volunteers. {NO_ROLLOUTS}")


class PublisherOptions(InPython, PublishOptions):
    source: str | os.PathLike[str] | None = None
    gpu_copy: bool | None = None
    rank: int | None = 0


class Asking(Group):
    """The arguments of `submit` and `generate`. They meet the checks of the HTTP API."""

    prompts: Any = field(kw_only=False)
    n: int = 1
    max_tokens: int | Sequence[int] | None = 256
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | Sequence[int] | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: str | None = None
    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    scale_logprobs: bool = False
    routed_experts: bool = False
    min_version: int | None = None
    min_step: int | None = None
    max_staleness: int | None = None
    span_versions: bool = False
    batch_size: int | None = None
    timeout: float | None = 600.0
