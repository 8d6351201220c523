"""Moves a node's weights from version to version: a trainer signs them, and a follower applies them."""
