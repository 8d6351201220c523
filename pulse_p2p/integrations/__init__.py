"""Hooks for training frameworks. None of them is imported until it is asked for."""
