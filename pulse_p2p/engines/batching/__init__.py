"""Continuous batching for the engines that leave it to us: transformers and llama.cpp."""
