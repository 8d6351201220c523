"""The dtype that each tensor is published in."""

from collections.abc import Mapping
from dataclasses import dataclass

from pulse_p2p.records.layout import Layout, TensorSpec

FLOATS = (
    "F16",
    "BF16",
    "F32",
    "F64",
)  # those that can be cast; fp8 comes with scales, which a cast would ignore


@dataclass(frozen=True)
class Cast:
    dtype: str | None = None
    exact: frozenset[str] = frozenset()  # tensors that the model keeps in fp32, such as a router's bias

    def of(self, spec: TensorSpec) -> TensorSpec:
        if self.dtype is None or spec.dtype not in FLOATS:
            return spec
        if spec.name in self.exact and self.dtype != "F64":
            return spec if spec.dtype != "F64" else TensorSpec(spec.name, "F32", spec.shape)
        return TensorSpec(spec.name, self.dtype, spec.shape)


def main_dtype(specs: Layout | Mapping[str, TensorSpec]) -> str | None:
    """That of the largest tensor of floats, which is the one to serve the model in."""
    floats = [
        spec
        for spec in (specs.specs if isinstance(specs, Layout) else specs).values()
        if spec.dtype in FLOATS
    ]
    return max(floats, key=lambda spec: spec.count).dtype if floats else None
