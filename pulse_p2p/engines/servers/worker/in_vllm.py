"""A weight transfer backend, which vLLM registers as it imports the worker extension."""

import secrets
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from starlette.responses import Response
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory

from . import job


@dataclass
class Nothing:
    """Requests carry no data: it is in the job file."""


class Backend(WeightTransferEngine):
    init_info_cls = update_info_cls = Nothing

    def receive_weights(self, update_info: Nothing) -> None:
        job.run(partial(job.write, self.model), self.device)

    # Patches go into the live tensors, so there is nothing to set up or finish.
    def init_transfer_engine(self, init_info: Nothing) -> None: ...
    def start_weight_update(self) -> None: ...
    def finish_weight_update(self) -> None: ...
    def shutdown(self) -> None: ...


WeightTransferEngineFactory.register_engine("pulse", Backend)


class Extension:
    def pulse_settings(self: Any) -> dict[str, bool]:
        return {
            "speculates": self.vllm_config.speculative_config is not None,
            "has_experts": self.vllm_config.aux_output_config.enable_return_routed_experts,
        }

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
    """vLLM names each token's weights and experts only once a request ends, which may be too late."""
    from vllm.outputs import RequestOutput
    from vllm.v1.engine.output_processor import RequestState

    make, merge = RequestState._new_completion_output, RequestOutput.add

    def labelled(state: Any, *arguments: Any, **options: Any) -> Any:
        output = make(state, *arguments, **options)
        output.weight_versions = state._weight_version_spans()
        if chunks := state.routed_experts_chunks:
            output.routed_experts, state.routed_experts_chunks = np.concatenate(chunks), []
        return output

    def merged(earlier: Any, later: Any, *arguments: Any, **options: Any) -> None:
        """Events that wait to be sent become one, which would have only the later experts."""
        for first, second in zip(earlier.outputs, later.outputs, strict=False):
            if first.routed_experts is not None and second.routed_experts is not None:
                second.routed_experts = np.concatenate([first.routed_experts, second.routed_experts])
        merge(earlier, later, *arguments, **options)

    RequestState._new_completion_output, RequestOutput.add = labelled, merged
