"""Every error that the package raises on purpose. Each message names the cause and, if any, the remedy."""

import math


class PulseError(Exception):
    """The base of all errors below."""


class InputError(PulseError, ValueError):
    """The caller is at fault: an argument, option or file cannot be used."""


class BadInvite(InputError):
    """The invite is cut short, mistyped or from a newer release."""


class BadCheckpoint(InputError):
    """The path is not a checkpoint that can be read."""


class MissingCheckpoint(BadCheckpoint):
    """There is no such path or hub id."""


class IncompleteCheckpoint(BadCheckpoint):
    """The checkpoint may still be being written."""


class BadPatch(InputError):
    """The patch is cut short, altered or not a patch."""


class WrongBase(InputError):
    """The patch is sound, but was made from other weights."""


class LayoutChanged(InputError):
    """The tensors' names, shapes or dtypes differ, so they cannot be updated in place."""


class PeerError(PulseError):
    """Whoever sent these bytes is at fault."""


class Malformed(PeerError):
    """The bytes break a format or one of its caps."""


class NewerFormat(Malformed):
    """The bytes carry a format version that this release does not know."""


class OtherProtocol(PeerError):
    """A member greets with another protocol number. That is only its word, and costs it only the stream."""


class NeedsUpgrade(PulseError):
    """The swarm's trainer has signed a version that needs a later release. No peer is at fault."""

    epoch: float = math.inf  # of the key that signed it, if that may since have been replaced


class Untrusted(PeerError):
    """A signature or proof does not hold."""


class MachineError(PulseError):
    """This machine is at fault: its disk, memory, ports or devices."""


class HomeError(MachineError):
    """The home folder is in use, damaged or belongs to something else."""


class HomeInUse(HomeError):
    """Another node runs in it."""


class NoRoom(MachineError):
    """The disk, or the share of it that the node may use, is too small."""


class Halted(PulseError):
    """This trainer's key has signed two manifests for one version, or has been replaced."""


class NetworkError(MachineError):
    """The libp2p daemon cannot run, or no peer or mirror can be reached."""


class EngineError(MachineError):
    """The inference engine cannot load or run the swarm's model."""


class Unloadable(EngineError):
    """One version cannot be loaded. A later one may be."""


class Unservable(Unloadable):
    """The model is of a kind that the engine cannot generate text with."""


class Returned(PulseError):
    """Nothing is wrong with the work, but another volunteer would get on with it sooner."""


class WaitTimeout(PulseError, TimeoutError):
    """A version or a rollout did not arrive in time."""


class Closed(PulseError):
    """The publisher or follower has been closed."""
