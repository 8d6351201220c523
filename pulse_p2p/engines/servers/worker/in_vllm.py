"""A weight transfer backend, which vLLM registers as it imports the worker extension."""

import secrets
import sys
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.model_executor.model_loader.checkpoint_weight_patch import (
    CheckpointWeightPatch,
    load_checkpoint_weight_patches,
)

from . import job


@dataclass
class Nothing:
    """Requests carry no data: it is in the job file."""


class Backend(WeightTransferEngine):
    init_info_cls = update_info_cls = Nothing

    def receive_weights(self, update_info: Nothing) -> None:
        job.run(self._load, self.device)

    def _load(self, patches: list[job.Patch]) -> None:
        load_checkpoint_weight_patches(
            self.model,
            [CheckpointWeightPatch(p.name, p.shape, p.values.dtype, p.values, p.indices) for p in patches],
            max_chunk_bytes=sys.maxsize,  # the node has chosen what shares a call
            validate_unique_indices=False,
        )

    # Patches go into the live tensors, so there is nothing to set up or finish.
    def init_transfer_engine(self, init_info: Nothing) -> None: ...
    def start_weight_update(self) -> None: ...
    def finish_weight_update(self) -> None: ...
    def shutdown(self) -> None: ...


WeightTransferEngineFactory.register_engine("pulse", Backend)


class Extension:
    def pulse_logprobs(self: Any, mode: str) -> None:
        if self.model_runner.sampler is not None:  # only a pipeline's last stage has one
            self.model_runner.sampler.logprobs_mode = mode


class Guard:
    """vLLM's own key leaves the routes open that can call anything in a worker."""

    def __init__(self, app: Any) -> None:
        self._app, self._wanted = app, b"Bearer " + (job.FOLDER / "key").read_bytes()
        _label_every_event()  # this is the one hook that runs in the HTTP server's process

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        is_allowed = scope["type"] == "lifespan" or secrets.compare_digest(given, self._wanted)
        await (self._app if is_allowed else Response(status_code=401))(scope, receive, send)


def _label_every_event() -> None:
    """vLLM names each token's weights only once a request ends, and a volunteer may leave before that."""
    from vllm.v1.engine.output_processor import RequestState

    make = RequestState._new_completion_output

    def labelled(state: Any, *arguments: Any, **options: Any) -> Any:
        output = make(state, *arguments, **options)
        output.weight_versions = state._weight_version_spans()
        return output

    RequestState._new_completion_output = labelled
