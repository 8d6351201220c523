"""An always-on entry point: it forwards patches and passes blocks through, and holds no weights."""

from contextlib import ExitStack
from random import Random

from pulse_p2p.errors import PeerError
from pulse_p2p.machine import free_memory
from pulse_p2p.nodes.events import OnEvent, ignore
from pulse_p2p.nodes.housing import Housing
from pulse_p2p.nodes.node import Node, link_mirror
from pulse_p2p.nodes.options import GuestOptions
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.peers import SEED
from pulse_p2p.swarm.commands import Holdings, Install, Installed, ReadBlock, ReplicaWrite, Result, Void
from pulse_p2p.swarm.core import Core
from pulse_p2p.swarm.summary import Summary
from pulse_p2p.swarm.tuning import Tuning
from pulse_p2p.text import parse_size
from pulse_p2p.weights import transitions

# Where nobody else can be dialled, every peer of the swarm is the seed's neighbour.
_TUNING = Tuning(most_neighbours=96)


def work_without_weights(command: ReplicaWrite | ReadBlock) -> Result:
    """With no blocks, moving to a version is done at once, and a block is only checked."""
    if not isinstance(command, Install):
        return command if isinstance(command, Void) else Holdings(0, True)
    try:
        transitions.unpack_block(command.block, command.packed, command.info)
    except PeerError:
        return Installed(command.peer, command.block.key, honest=False, kept=False, whole=False)
    return Installed(command.peer, command.block.key, honest=True, kept=False, whole=False)


def start_seed(
    invite: str, options: GuestOptions, stack: ExitStack, tuning: Tuning = _TUNING, on_event: OnEvent = ignore
) -> Node:
    """Until `stack` is closed. Its home folder holds only its key, its port and the peers that it has met."""
    joined = Invite.parse(invite).with_contacts(*options.contacts)
    core = Core(joined.swarm, tuning, Random(), is_trainer=False, is_seed=True)
    core.cache.plan = Housing(free_memory(), parse_size(options.max_memory), holds_weights=False).plan
    (home := stack.enter_context(options.folder(joined).lock())).join(joined)
    node = Node(
        core,
        Summary(core),
        home,
        joined,
        options,
        role=SEED,
        work=work_without_weights,
        on_event=on_event,
        mirror=link_mirror(core, joined, options),
    )
    stack.callback(node.close)
    return node
