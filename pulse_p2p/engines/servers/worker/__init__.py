"""Runs inside an engine's workers. The node copies this package next to its job files, as `pulse_worker`.

The engine's environment need not have pulse-p2p, so nothing here may import it. A user's own vLLM server
does have it, and imports this package where it lies.
"""
