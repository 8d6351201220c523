"""Methods for vLLM's workers, and the guard of a server that the node has started."""

import secrets
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from starlette.responses import Response

from . import job


class Extension:
    """Each `folder` is the node's workspace. vLLM is imported late, since its own import leads here."""

    def pulse_update(self: Any, folder: str) -> None:
        from vllm.config import set_current_vllm_config

        with set_current_vllm_config(self.vllm_config):
            job.run(Path(folder), partial(job.write, self.get_model()), self.device)
        self.model_runner.on_target_weights_replaced()

    def pulse_reload(self: Any, folder: str) -> None:
        """The server's own loader may be one for another format, or for a bucket."""
        with job.reporting(Path(folder)), safe_open(Path(folder, "model", "model.safetensors"), "pt") as file:
            self.reload_weights((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118

    def pulse_adapt(self: Any, folder: str, name: str, number: str) -> list[str]:
        """Returns the adapter's layers that this rank does nothing with, which vLLM passes over."""
        from vllm.lora.request import LoRARequest

        path = str(Path(folder, "adapter"))
        with job.reporting(Path(folder)), torch.inference_mode():
            self.add_lora(LoRARequest(name, int(number), path, load_inplace=True))
            manager = self.model_runner.lora_manager._adapter_manager
            adapter, self.pulse_adapter_path = manager.get_adapter(int(number)), path
            used = {id(manager._get_lora_layer_weights(adapter, module)) for module in manager.modules}
            return [module for module, weights in adapter.loras.items() if id(weights) not in used]
        return []

    def pulse_adapter(self: Any) -> str | None:
        return getattr(self, "pulse_adapter_path", None)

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
