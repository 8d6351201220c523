"""Runs the whole job on a GPU, and checks and times each stage. `scripts/check-gpu.sh` runs it."""
