"""Weights where they live: checkpoint files, torch models and a node's replica."""
