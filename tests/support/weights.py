"""Weights that look trained, steps that look like RL steps, and comparison by bits."""

import torch


def bits(tensor):
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8)


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(actual[name]), bits(tensor)), name


def clone(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def as_module(tensors):
    """Its state dict is these very tensors."""
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        owner = module
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        owner.register_buffer(last, tensor)
    return module


def noise(dtype, shape, seed=0):
    """Any bits at all, NaN payloads included."""
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    count = torch.Size(shape).numel()
    raw = torch.randint(0, 256, (max(count, 1) * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return raw.view(dtype)[:count].reshape(shape).clone()


class Run:
    """fp32 master weights that take small random steps, and are published rounded."""

    def __init__(self, tensors=8, size=40_000, rate=1e-5, seed=0, dtype=torch.bfloat16):
        self._generator = torch.Generator().manual_seed(seed)
        self._rate, self._dtype = rate, dtype
        self.master = {f"layers.{n}.weight": 0.05 * self._normal(size) for n in range(tensors)}

    def _normal(self, shape):
        return torch.randn(shape, generator=self._generator)

    @property
    def weights(self):
        return {name: tensor.to(self._dtype, copy=True) for name, tensor in self.master.items()}

    def step(self):
        for tensor in self.master.values():
            tensor += self._rate * self._normal(tensor.shape)
        return self.weights
