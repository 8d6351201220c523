"""The transformers engine."""

import gc
import logging
from collections.abc import Container, Iterator, Sequence
from functools import partial

import torch

from pulse_p2p.checkpoints.cast import main_dtype
from pulse_p2p.engines.cards import hardware_of
from pulse_p2p.engines.hf.batcher import Batcher
from pulse_p2p.engines.hf.decoder import check_decodable
from pulse_p2p.engines.hf.going import Going
from pulse_p2p.engines.hf.loading import Loaded, load, loaded_bytes, recipe
from pulse_p2p.engines.hf.room import confine
from pulse_p2p.engines.interface import Supply
from pulse_p2p.engines.loadable import check_family, check_version
from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.errors import EngineError, LayoutChanged, Unloadable, WaitTimeout
from pulse_p2p.limits import MAX_ROWS
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import COUNTS_DRAWN, GUMBEL, SETTINGS, Failure, Part, Row
from pulse_p2p.text import plain
from pulse_p2p.weights.feed import replica_tensor

log = logging.getLogger(__name__)

_CPU_ROWS = 32  # more gain little there


class TransformersEngine:
    name = "transformers"
    abilities = frozenset({*SETTINGS, COUNTS_DRAWN, GUMBEL})

    def __init__(self, device: torch.device, batch_size: int | None = None) -> None:
        self.device, self._most = device, batch_size or (_CPU_ROWS if device.type == "cpu" else MAX_ROWS)
        self.device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        # On recent cards torch prefers cuDNN, which builds a graph for each shape. Every token is a new one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.hardware = hardware_of(device)
        self.version = 0
        self.loaded: Loaded | None = None
        self.built_from: VersionInfo | None = None
        self._batcher: Batcher | None = None
        self._carried: list[Going] = []  # rows that wait for a new module

    @property
    def batch_size(self) -> int:
        return self._batcher.places if self._batcher else self._most

    @batch_size.setter
    def batch_size(self, most: int) -> None:
        self._most = most

    @property
    def context(self) -> int:
        if self._batcher:
            return self._batcher.context
        return ModelConfig.of(self.built_from).context if self.built_from else 0

    def admit(self, info: VersionInfo) -> None:
        check_family(info)
        check_decodable(info.files())
        self.hardware.check(
            loaded_bytes(info), main_dtype(info.served), has_served=self.built_from is not None
        )

    def sync(self, supply: Supply) -> dict[str, object]:
        if via := self._update(supply):
            if self._batcher:
                self._batcher.note_update()
            return {"via": via}
        with supply.frozen() as (info, replica):
            self.admit(info)
            check_version(info)
            self._unload()  # frees the device for the new model
            confine(self.device)
            self.loaded, self.built_from = load(info, partial(replica_tensor, replica), self.device), info
            if self.loaded.sparse:
                supply.update(self.loaded.model)  # from here on, the follower keeps its changes
                supply.upload_ahead(self.device)
            else:
                log.info(
                    "This model's tensors are rearranged or unpacked, so each version is loaded in full."
                )
            try:
                self._rebuild()
            except torch.OutOfMemoryError:
                raise EngineError(
                    f"The model leaves no room on {self.device} to run it. `pulse join` works without."
                ) from None
            except Exception as error:  # noqa: BLE001 - transformers has no error class of its own
                raise Unloadable(f"transformers cannot run this model: {plain(repr(error), 300)}.") from None
            self.version = info.version
        return {"via": "start"}

    def release(self, supply: Supply) -> None:
        self._unload()
        supply.upload_ahead(None)
        supply.follow(self, None)  # which drops the changes that waited on the device
        if self.device.type != "cpu":
            torch.accelerator.empty_cache()

    def close(self) -> None:
        """It waits for nothing."""

    def _unload(self) -> None:
        self._carried += self._batcher.release() if self._batcher else []
        had_model, self.version, self.loaded, self._batcher = bool(self.loaded), 0, None, None
        if had_model:
            gc.collect()  # a module has cycles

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

    def add(self, number: int, row: Row) -> None:
        self._whole().add(number, row)

    def abort(self, number: int) -> None:
        self._carried = [row for row in self._carried if row.number != number]
        if self._batcher:
            self._batcher.abort(number)

    def step(self) -> list[Part | Failure]:
        news = self._whole().step()
        for part in news:
            if isinstance(part, Part):
                part.version = self.version
        return news

    def generate(self, rows: Sequence[Row], dropped: Container[int]) -> Iterator[list[Part]]:
        batcher = self._whole()
        try:
            for number, row in enumerate(rows):
                batcher.add(number, row, is_fixed=True)
            while True:
                for number in (number for number in range(len(rows)) if number in dropped):
                    batcher.abort(number)
                if batcher.is_empty:
                    return
                news = batcher.step()
                if failure := next((each for each in news if isinstance(each, Failure)), None):
                    raise failure.error
                yield [part for part in news if isinstance(part, Part)]
        finally:
            for number in range(len(rows)):
                batcher.abort(number)

    def _whole(self) -> Batcher:
        if self.loaded is None or not self.version:
            raise EngineError("The engine holds no whole version.")
        return (
            self._batcher if self._batcher and self._batcher.model is self.loaded.model else self._rebuild()
        )

    def _rebuild(self) -> Batcher:
        """For a new module. Rows that were running are read again."""
        assert self.loaded is not None
        self._carried += self._batcher.release() if self._batcher else []
        self._batcher = Batcher(self.loaded.model, self._most)
        self._batcher.take_over(self._carried)
        self._carried = []
        return self._batcher
