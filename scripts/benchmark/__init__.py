"""Measures patch sizes, speed and memory on real GRPO runs. Needs Linux."""
