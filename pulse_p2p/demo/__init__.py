"""`pulse demo`: a whole swarm on one machine, with real training."""
