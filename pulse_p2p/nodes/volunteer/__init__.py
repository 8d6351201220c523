"""The node that keeps an engine on the newest version."""
