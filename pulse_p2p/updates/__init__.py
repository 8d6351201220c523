"""What a model is given to take a version, and how that is written into a torch module."""
