"""Long runs that try to break the swarm. The tests run a little of some. See docs/internals/stress.md."""
