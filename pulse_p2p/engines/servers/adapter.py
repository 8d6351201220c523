"""A swarm's LoRA adapter, which a server takes apart from the model, and whole at each version."""

import itertools
import json
import mmap
import os
import weakref
from collections.abc import Sequence

import numpy as np

from pulse_p2p.checkpoints import lora
from pulse_p2p.checkpoints.export import SafetensorsWriter, safetensors_places
from pulse_p2p.checkpoints.names import PEFT_PREFIX, adapted_module
from pulse_p2p.errors import InputError, Unservable
from pulse_p2p.machine import memory_file
from pulse_p2p.records.files import ADAPTER_CONFIG
from pulse_p2p.records.layout import Layout
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import plain
from pulse_p2p.updates.changes import Changes
from pulse_p2p.updates.snapshot import Snapshot


def base_of(layout: Layout) -> Layout:
    """The model under the adapter, if there is one."""
    specs = [spec for spec in layout.tensors if not adapted_module(spec.name)]
    return Layout.of(specs, {tie.alias: tie.target for tie in layout.ties if not adapted_module(tie.alias)})


def config_of(info: VersionInfo) -> bytes | None:
    """With only the settings that a trainer publishes, since it may come from a stranger."""
    if (given := info.files().get(ADAPTER_CONFIG)) is None:
        return None
    try:
        return lora.config_file(json.loads(given), info.served.specs)[ADAPTER_CONFIG]
    except (InputError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Unservable(f"The config of this swarm's adapter is not valid: {plain(error, 200)}") from None


class Adapter:
    """Its file is in memory, as the changes are, so that a version costs the disk nothing."""

    def __init__(self, snapshot: Snapshot, config: bytes) -> None:
        self.config, descriptor = config, memory_file()
        weakref.finalize(self, os.close, descriptor)
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        specs = {PEFT_PREFIX + n: spec for n, spec in snapshot.info.served.specs.items() if adapted_module(n)}
        with open(descriptor, "wb", closefd=False) as file:
            writer = SafetensorsWriter({file: specs})
        for block in (block for spec in specs.values() for block in spec.blocks()):
            writer.write(block, snapshot.weights.read(block))
        self._memory, (_, self._places) = mmap.mmap(descriptor, 0), safetensors_places(specs)

    def write(self, steps: Sequence[Changes]) -> None:
        """Those of the changes that are the adapter's."""
        for changes in steps:
            for packed in changes.packs:
                indices, bits = changes.arrays(packed)
                for name in packed.runs.keys() & self._places.keys():
                    for at, run in itertools.product(self._places[name], packed.runs[name]):
                        tensor = np.frombuffer(self._memory, bits.dtype, run.extent, at)[run.offset :]
                        tensor[indices[run.start : run.stop]] = bits[run.start : run.stop]
