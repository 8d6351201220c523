"""Where a token stands among its row's scores, without a sort. Of two equal scores, the lower token leads."""

import numpy as np
import torch

from pulse_p2p.codec.jit import summing_kernel


def are_ahead(scores: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    own, ids = scores.gather(1, tokens[:, None]), torch.arange(scores.shape[1], device=scores.device)
    return (scores > own) | ((scores == own) & (ids < tokens[:, None]))


def share_ahead(scores: torch.Tensor, rows: list[int], tokens: torch.Tensor) -> torch.Tensor:
    """For each of these rows, the probability of all tokens that are ahead of its own."""
    if scores.device.type != "cpu":
        return (scores[rows].softmax(-1) * are_ahead(scores[rows], tokens[rows])).sum(-1)
    # A row at a time, which stays in the processor's cache.
    pairs = ((scores[row].contiguous(), int(tokens[row])) for row in rows)
    return torch.tensor([_share_ahead(own.numpy(), own.softmax(-1).numpy(), token) for own, token in pairs])


@summing_kernel
def _share_ahead(scores: np.ndarray, weights: np.ndarray, token: int) -> float:
    own, total = scores[token], np.float32(0)
    for other in range(len(scores)):
        is_ahead = (scores[other] > own) | ((scores[other] == own) & (other < token))
        total += weights[other] * np.float32(is_ahead)
    return float(total)
