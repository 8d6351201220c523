"""The node that publishes versions and asks for rollouts."""
