"""The manifest of a model that is too large to make."""

from pulse_p2p.records.blobs import Ref
from pulse_p2p.records.layout import DTYPES
from pulse_p2p.records.manifest import MANIFEST_FORMAT, Manifest
from pulse_p2p.records.run import Run

WEIGHTS = 8_190_735_360


def qwen3_8b(dtype="BF16", group=0, family="qwen3", unpacked_bytes=0):
    served, ref = WEIGHTS * DTYPES[dtype][0], Ref.of(b"")
    shape = {"embedding": 151_936 * 4096, "context": 40_960, "token_bytes": 147_456}
    run = Run(family, WEIGHTS, dtype=dtype, unpacked_bytes=unpacked_bytes, group=group, **shape)
    stored = WEIGHTS * 34 // 32 if group else served
    numbers = MANIFEST_FORMAT, bytes(32), 1, 1, None, 1, None, bytes(32), stored, 0
    return Manifest(*numbers, ref, ref, None, None, served_bytes=served if group else None, run=run)
