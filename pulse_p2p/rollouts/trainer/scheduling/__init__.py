"""Decides which volunteer generates what. Like the swarm's core, it has no I/O and no clock."""
