"""Sparse diffs, updates, checksums and draws on any device: Triton kernels on a GPU, torch elsewhere.

This package imports only torch and, when a kernel is first needed, Triton.
"""

from cuda_ops.changes import Changes, pack
from cuda_ops.checksum import checksum
from cuda_ops.diff import diff
from cuda_ops.grid import grid_diff
from cuda_ops.gumbel import gumbel_argmax
from cuda_ops.scatter import scatter

__all__ = ["Changes", "checksum", "diff", "grid_diff", "gumbel_argmax", "pack", "scatter"]
