"""What a process does in a swarm: publish, follow, serve or observe."""
