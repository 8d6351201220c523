"""Inference engines, and the OpenAI-compatible API in front of them."""
