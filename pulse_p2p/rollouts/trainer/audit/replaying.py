"""Lets a trainer check a rollout for itself, with a model of its own."""

from base64 import b64decode
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from pulse_p2p.errors import InputError
from pulse_p2p.records.work import Part
from pulse_p2p.rollouts.rollout import Rollout
from pulse_p2p.rollouts.trainer.audit.measuring import measure
from pulse_p2p.rollouts.trainer.scheduling.drafts import Stretch


def replay(model: Any, rollout: Rollout) -> list[float]:
    """Each token's margin in nats: 0 if the rollout's seed draws that token, and more the further it lost.

    `model` is a transformers model with the rollout's weights. For a rollout that spans versions, give a
    mapping from each version to such a model.
    """
    if not isinstance(rollout, Rollout) or not rollout.stretches:
        raise InputError("replay needs a Rollout as `generate` returns it, with its seed and stretches.")
    row, versions = rollout.row(), sorted(set(rollout.token_versions))
    stretches = [
        Stretch(s["start"], s["volunteer"], s["version"], s["reread"], s["noise"]) for s in rollout.stretches
    ]
    if not all(stretch.noise for stretch in stretches):
        raise InputError("This rollout cannot be replayed: its volunteer's engine has no known noise.")
    models = model if isinstance(model, Mapping) else {rollout.version: model}
    if not all(isinstance(models.get(version), torch.nn.Module) for version in versions):
        wanted = (
            "a loaded model, not a path or a state dict"
            if len(versions) == 1
            else "a dict with a model for each"
        )
        raise InputError(f"This rollout was drawn by versions {versions}. Give {wanted}.")
    with ExitStack() as stack:
        for module in (module for version in versions for module in models[version].modules()):
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        whole = Part.of(0, rollout.token_ids, rollout.logprobs, experts=b64decode(rollout.packed_experts))
        found = measure(models.get, row, whole, stretches)
        return [margin for measured in found for margin in measured.reading.margins.tolist()]
