from pulse_p2p.updates.snapshot import Served


def replica_tensor(replica, name):
    """As an engine holds it. Unless the replica has it as codes, it is a view of the replica's memory."""
    return Served(replica).in_torch(name)
