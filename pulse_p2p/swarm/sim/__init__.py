"""The production protocol core on a modelled network. Every figure that it gives is simulated."""
