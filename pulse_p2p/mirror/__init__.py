"""A bucket or a folder that also carries a swarm's versions."""
