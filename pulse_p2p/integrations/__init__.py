"""Hooks for trainers. None of them is imported until it is asked for."""
