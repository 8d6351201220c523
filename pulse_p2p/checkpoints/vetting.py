"""What a trainer settles before it signs weights: their files, their dtypes, and that they can be loaded."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from pulse_p2p.checkpoints.cast import Cast, main_dtype
from pulse_p2p.checkpoints.config import CONFIG, settings_of, with_settings
from pulse_p2p.checkpoints.model_files import Description
from pulse_p2p.checkpoints.quantised import scales_among
from pulse_p2p.checkpoints.skeleton import Fit
from pulse_p2p.errors import BadCheckpoint, IncompleteCheckpoint, Unservable
from pulse_p2p.records.files import ADAPTER_CONFIG, TOKENIZER_FILES, VOCABULARIES, layered
from pulse_p2p.records.layout import DTYPES, Layout, TensorSpec
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_GENERATES = re.compile("CausalLM|ConditionalGeneration|LMHead")


class Vetter:
    """Each answer is worked out once for each layout and config.

    Where it `generates`, only what volunteers can serve is signed. Otherwise the rest is signed for `join`.
    """

    def __init__(
        self,
        dtype: str | None = None,
        given: Mapping[str, bytes] | None = None,
        *,
        generates: bool = False,
        warns: bool = True,
    ) -> None:
        self.dtype, self._level = dtype, logging.WARNING if warns else logging.DEBUG
        self.generates = generates
        self.given = dict(given or {})  # they take the place of the files that come with the weights
        self.last_files: dict[str, bytes] = {}
        self.last_names: frozenset[str] = frozenset()
        self.flaw: str | None = None  # of the trainer's module, by which it is not the model that is served
        self._fit: tuple[object, Fit | str] | None = None
        self._cast: tuple[object, Cast] | None = None
        self._approved: tuple[object, dict[str, bytes]] | None = None
        self._obstacle: str | None = None  # to serving the weights that were approved last

    def own_files(self, model: Description) -> dict[str, bytes]:
        try:
            return model.all_files()
        except BadCheckpoint as error:
            if VOCABULARIES.isdisjoint(self.given):
                if self.generates:
                    raise
                log.log(self._level, "%s Until then, none is published.", error)
            return model.files

    def check_servable(self) -> None:
        if obstacle := self._obstacle or self.flaw:
            raise BadCheckpoint(obstacle)

    def files(self, specs: Mapping[str, TensorSpec], own: Mapping[str, bytes]) -> dict[str, bytes]:
        """Trainers save a config and a tokenizer late, or only once. Until then, the last ones still hold."""
        files, last = layered(own, self.given), self.last_files
        if self.last_names.isdisjoint(specs):
            return files
        if CONFIG not in files:
            files = {
                n: content for n, content in last.items() if n not in {*TOKENIZER_FILES, ADAPTER_CONFIG}
            } | files
        is_same_family = settings_of(files).get("model_type") == settings_of(last).get("model_type")
        if is_same_family and VOCABULARIES.isdisjoint(files) and not VOCABULARIES.isdisjoint(last):
            files = layered(
                files, {n: content for n, content in last.items() if n in TOKENIZER_FILES}, self.given
            )
        return files

    def cast(self, specs: Mapping[str, TensorSpec], own: Mapping[str, bytes]) -> Cast:
        if self.dtype is None:
            return Cast()
        fit = self._fit_of(specs, self.files(specs, own))
        if self._cast is None or self._cast[0] != (fit, self.dtype, tuple(specs)):
            kept = fit.kept_in_fp32(self.dtype) if isinstance(fit, Fit) else frozenset()
            self._cast = (
                (fit, self.dtype, tuple(specs)),
                Cast(self.dtype, kept | scales_among(specs.values())),
            )
        return self._cast[1]

    def approve(self, layout: Layout, own: Mapping[str, bytes]) -> dict[str, bytes]:
        """The files to sign with these weights. Raises `BadCheckpoint` if volunteers could not load them."""
        if self.flaw and self.generates:
            raise BadCheckpoint(self.flaw)
        files = self.files(layout.specs, own)
        if VOCABULARIES & own.keys() and (part := _without_vocabulary(files)):  # `given` has displaced it
            raise IncompleteCheckpoint(part)
        if self._approved is None or self._approved[0] != (layout, files):
            self._approved = (layout, files), self._checked(layout, files)
        return self._approved[1]

    def _checked(self, layout: Layout, files: dict[str, bytes]) -> dict[str, bytes]:
        if empty := [
            spec.name for spec in layout.tensors if spec.name.endswith(".weight") and spec.shape == (0,)
        ]:
            raise BadCheckpoint(
                f"{plain(empty[0])} is an empty placeholder, as ZeRO-3 leaves. Publish the module itself"
                " on every rank, or save with stage3_gather_16bit_weights_on_model_save, or run"
                " zero_to_fp32.py first."
            )
        if (part := _without_vocabulary(files)) and self.generates:
            raise IncompleteCheckpoint(part)
        settings, fit = settings_of(files), self._fit_of(layout.specs, files)
        obstacle = (self._misfit(fit, layout, settings) if isinstance(fit, Fit) else fit) or part
        if obstacle and self.generates:
            raise BadCheckpoint(f"{obstacle} Without --api, it is published for `pulse join`.")
        if obstacle and obstacle != self._obstacle:
            log.log(self._level, "%s Volunteers can join, but not serve.", obstacle)
        self._obstacle = obstacle
        if isinstance(fit, Fit) and fit.unties(layout):  # vLLM would pass over the head
            files = with_settings(files, tie_word_embeddings=False)
        if self.dtype and (dtype := main_dtype(layout)):  # or a cold load would cast back to the trainer's
            keys = [key for key in ("dtype", "torch_dtype") if key in settings] or ["dtype"]
            files = with_settings(files, **dict.fromkeys(keys, DTYPES[dtype][1]))
        return files

    def _misfit(self, fit: Fit, layout: Layout, settings: dict[str, Any]) -> str | None:
        """Raises if these are plainly meant to be generated with. Otherwise they may be right for `join`."""
        try:
            fit.check(layout.specs)
        except BadCheckpoint as error:
            is_plain = "auto_map" not in settings and fit.quantiser is None
            if self.generates or (
                is_plain and _GENERATES.search(str(settings.get("architectures") or "CausalLM"))
            ):
                raise
            return f"transformers cannot generate text with these weights. {error}"
        return None

    def _fit_of(self, specs: Mapping[str, TensorSpec], files: Mapping[str, bytes]) -> Fit | str | None:
        """Or why no model can be built from the config. None without one."""
        if CONFIG not in files:
            return None
        shapes = {name: spec.shape for name, spec in specs.items()}
        key = shapes, files[CONFIG], files.get(ADAPTER_CONFIG)
        if self._fit is None or self._fit[0] != key:
            try:
                self._fit = key, Fit(shapes, files)
            except Unservable as error:
                self._fit = key, str(error)
        return self._fit[1]


def _without_vocabulary(files: Mapping[str, bytes]) -> str | None:
    """The complaint, if they have only part of a tokenizer."""
    if not (pieces := TOKENIZER_FILES & files.keys()) or VOCABULARIES & pieces:
        return None
    return (
        f"The tokenizer has {min(pieces)} and no vocabulary, and must come whole from one place."
        " Save all of it with save_pretrained, beside the weights or in the folder for --files."
    )
