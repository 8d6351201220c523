"""Where the first release kept `Tuning`. The protocol itself is in `pulse_p2p.swarm`."""
