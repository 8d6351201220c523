"""The checks of `pulse doctor`."""
