"""The auditor's own model, since the trainer's has moved on, and is not what was published."""

from functools import partial
from typing import Any

import torch

from pulse_p2p.engines.loadable import is_same_model
from pulse_p2p.errors import Unloadable
from pulse_p2p.weights.history import History
from pulse_p2p.weights.replica import Forgotten


class ModelCopy:
    """For one thread."""

    def __init__(self, history: History, device: torch.device, dtype: torch.dtype) -> None:
        self._history, self._device, self._dtype = history, device, dtype
        self._loaded: Any = None
        self._version = 0

    def at(self, version: int) -> Any:
        """None if that version has been forgotten."""
        from pulse_p2p.engines.hf.loading import load, targets_in

        if version == self._version:
            return self._loaded.model
        try:
            info, read = self._history.described(version), partial(self._history.tensor, version)
            self._version = 0
            if self._loaded and self._loaded.sparse and is_same_model(info, self._loaded.info):
                for name, tensor in targets_in(self._loaded.model, info.served):
                    tensor.copy_(read(name))
            else:
                self._loaded = None
                self._loaded = load(info, read, self._device, self._dtype)
        except Forgotten:
            return None
        except Unloadable as error:
            if isinstance(error.__context__, Forgotten):
                return None
            try:  # transformers keeps some errors to itself
                self._history.described(version)
            except Forgotten:
                return None
            raise
        self._version = version
        return self._loaded.model
