"""The plug-in with which a user's own `vllm serve` follows a swarm.

vLLM imports this in each of its processes, wanted or not. If that fails, it logs the error and goes on to
serve the weights that it was started with. So all else is imported where a failure stops it.
"""

import os
import sys
from typing import Any

NAME = "pulse_p2p"


def register() -> None:
    """Gives every worker the methods that `--engine vllm` gives them."""
    if NAME not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    from vllm.v1.worker.worker_base import WorkerBase

    from pulse_p2p.engines.servers.worker.in_vllm import Extension
    from pulse_p2p.in_vllm import settings

    if sys.argv[1:2] == ["serve"]:  # before it spends minutes on its model
        with settings.exiting():
            settings.check_frontend()
            settings.read()
    for name, method in vars(Extension).items():
        if name.startswith("pulse_"):
            setattr(WorkerBase, name, method)


class Plugin:
    """For each process that answers HTTP requests. It adds no route."""

    name, required_tasks = NAME, None

    def attach_router(self, app: Any) -> None:
        from pulse_p2p.in_vllm.replies import Labelling

        app.add_middleware(Labelling)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        """Returns once vLLM holds a version, and only then does vLLM listen."""
        from pulse_p2p.in_vllm import settings
        from pulse_p2p.in_vllm.frontend import Frontend

        with settings.exiting():
            self._frontend = Frontend(engine_client)
            await self._frontend.start()

    async def stop(self, state: Any) -> None:
        await self._frontend.stop()
