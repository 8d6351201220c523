"""Weights as files and torch modules: reading, watching, exporting, and matching their names."""
