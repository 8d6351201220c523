"""A plug-in for verl, which finds `trainer.py` through an entry point. docs/verl.md has its settings."""
