"""A node's replica of the weights, and the ways in which changes move into and out of it."""
