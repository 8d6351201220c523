"""What a follower and a seed have in common: each has joined someone else's swarm."""

from contextlib import ExitStack
from typing import Self

from pulse_p2p.nodes.node import Node


class Member:
    _node: Node
    _cleanup: ExitStack

    @property
    def addresses(self) -> list[str]:
        """What others can give as `--peer` to enter the swarm through this node."""
        return self._node.contact.addresses

    @property
    def invite(self) -> str:
        """The swarm's invite, with this node as its first entry point."""
        return self._node.invite

    @property
    def node(self) -> Node:
        return self._node

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
