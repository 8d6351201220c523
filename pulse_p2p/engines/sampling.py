"""From logits to tokens."""

import torch

from pulse_p2p.errors import EngineError
from pulse_p2p.records.work import Sampling

NOT_FINITE = "The model's logits are not finite. Training may have diverged."
_COLDEST = 1e-6  # any lower and the logits could overflow


def log_probabilities(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Of the whole vocabulary, in fp32, as they are reported."""
    is_scaled = sampling.scale_logprobs and sampling.temperature > 0
    return (
        logits.float() / max(sampling.temperature, _COLDEST) if is_scaled else logits.float()
    ).log_softmax(-1)


def sample(logits: torch.Tensor, sampling: Sampling, chances: list[float]) -> torch.Tensor:
    """A token for each row, picked by the row's own number from [0, 1), whatever the device and the batch."""
    logits = logits.float()
    if not logits.amax(-1).isfinite().all():
        raise EngineError(NOT_FINITE)
    if sampling.temperature == 0:
        return logits.argmax(-1)
    weights = (logits / max(sampling.temperature, _COLDEST)).softmax(-1)
    if sampling.top_k > 0 or sampling.top_p < 1:
        ranked, order = weights.sort(dim=-1, descending=True, stable=True)
        if sampling.top_k > 0:
            ranked[:, sampling.top_k :] = 0
        beyond = ranked.cumsum(-1) - ranked >= sampling.top_p * ranked.sum(-1, keepdim=True)
        beyond[:, 0] = False  # a tiny top_p is 0 in fp32
        ranked[beyond] = 0
        weights = torch.zeros_like(weights).scatter_(-1, order, ranked)
    # In fp32 the sum would swallow unlikely tokens. Apple's GPUs have no fp64.
    sums = (weights.cpu() if weights.is_mps else weights).cumsum(-1, dtype=torch.float64)
    points = (1 - sums.new_tensor(chances)[:, None]) * sums[:, -1:]
    return torch.searchsorted(sums, points)[:, 0].to(logits.device)
