"""Measures patch sizes, speed and memory on real GRPO runs, and swarms on limited links. Needs Linux."""
