"""The processes that hold a server's weights, whether the node has started that server or runs inside it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from pulse_p2p.checkpoints.names import adapted_module
from pulse_p2p.engines.servers.workspace import Workspace
from pulse_p2p.errors import Unservable
from pulse_p2p.records.files import ADAPTER_CONFIG
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.updates.changes import Changes


class Ranks(ABC):
    workspace: Workspace
    ranks: int  # that run the plug-in

    @classmethod
    def check_adapter(cls, info: VersionInfo) -> None:
        """Raises if the version has an adapter that it cannot serve."""
        if ADAPTER_CONFIG in info.files():
            raise Unservable("This swarm trains a LoRA adapter, which needs --engine transformers or vllm.")

    @abstractmethod
    def pause(self) -> None:
        """Ends all requests. Pausing twice does no harm."""

    @abstractmethod
    def resume(self) -> None:
        """No new request meets the prefix cache of before."""

    @abstractmethod
    def run_job(self) -> None:
        """Has the plug-in take the workspace's job."""

    @abstractmethod
    def reload(self) -> None:
        """Loads the workspace's checkpoint in full."""

    def adapt(self) -> None:  # noqa: B027 - only a server that takes adapters needs it
        """Loads the workspace's adapter, if it has one, in place of the last."""

    @abstractmethod
    def checksums(self) -> dict[str, str]:
        """Of each tensor on each rank, under a key that ends with the tensor's name."""

    def update(self, steps: Sequence[Changes]) -> None:
        """While no request runs, and the workspace has the job for these steps."""
        names = {name for changes in steps for packed in changes.packs for name in packed.runs}
        if not all(map(adapted_module, names)):
            self.run_job()
        if (adapter := self.workspace.adapter) and any(map(adapted_module, names)):
            adapter.write(steps)
            self.adapt()
