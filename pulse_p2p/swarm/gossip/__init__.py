"""Moves the chunks of a patch between neighbours: who offers what, who takes it, and how fast."""
