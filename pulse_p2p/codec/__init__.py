"""Blocks to segments and back, and the two containers of segments: patch files and chunked patches."""
