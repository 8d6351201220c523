"""The 8-bit grid as docs/internals/patch-format.md states it. It shares no code with the package."""

import torch

from tests.support.weights import Run


class Grid:
    """Gives what volunteers serve of each version in turn. It takes all matrices but `exact` as codes."""

    def __init__(self, exact=(), by_rows=False):
        self.exact, self.by_rows, self.scales, self._shapes = set(exact), by_rows, {}, None

    def served(self, weights):
        if self._shapes != (shapes := {name: tensor.shape for name, tensor in weights.items()}):
            self.scales, self._shapes = {}, shapes
        return {name: self._served(name, tensor.detach()) for name, tensor in weights.items()}

    def _served(self, name, tensor):
        if tensor.ndim < 2 or tensor.dtype.itemsize != 2 or name in self.exact:
            return tensor.clone()
        if tensor.shape[-1] % 32 and not self.by_rows:
            return tensor.clone()
        rows = tensor.float().reshape(-1, tensor.shape[-1] if self.by_rows else 32)
        peak = rows.abs().amax(1, keepdim=True)
        old = self.scales.get(name, torch.zeros_like(peak))
        fresh = torch.where(peak < 1e-30, 0, peak * torch.tensor(1 / (120 if self.by_rows else 94)))
        if not self.by_rows:
            half = fresh.half()
            fresh = half.where(
                half.float() >= fresh, (half.view(torch.int16) + 1).view(torch.float16)
            ).float()
        scale = self.scales[name] = old.where((60 * old <= peak) & (peak <= 127 * old), fresh)
        codes = (rows * (1 / scale)).nan_to_num(0, 0, 0).round().to(torch.int8)
        return (codes * scale).to(tensor.dtype).view(tensor.shape)


class MatrixRun(Run):
    """With a vector too. At each step, one row outgrows its scale and one shrinks away from it."""

    def __init__(self, tensors=6, size=(150, 416), **options):
        super().__init__(tensors, size, **options)
        self.master["norm.weight"], self._steps = 1 + self._normal(100), 0

    def step(self):
        self._steps += 1
        self.master["layers.0.weight"][self._steps] *= 1.2
        self.master["layers.1.weight"][-self._steps] *= 0.4
        return super().step()
