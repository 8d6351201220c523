"""The publisher, follower, volunteer and seed, which wire the other packages together."""
