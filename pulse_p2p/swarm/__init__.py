"""The swarm as state machines: events and time in, commands out. No I/O, torch or hivemind."""
