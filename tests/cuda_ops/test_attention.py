"""Each way to attend over pages, against the definition. Triton's is on a GPU if there is one."""

import math

import pytest
import torch

from cuda_ops import attention
from cuda_ops.attention import PAGE, Scoring, Sight
from pulse_p2p.engines.hf import cpu_attention
from tests.cuda_ops.test_kernels import DEVICE, needs_triton

WAYS = {
    "triton": (attention.attend_in_place, DEVICE),
    "cpu": (cpu_attention.attend_in_place, "cpu"),
    "torch": (lambda query, *more: attention.attend_gathered(query, *more, len(query), 4), DEVICE),
}


def given(dtype, device, heads, key_heads, key, value):
    """Another layer's NaNs lie between the pages."""
    torch.manual_seed(0)
    memory = torch.full((9, 2, key_heads * PAGE * (key + value)), math.nan, dtype=dtype, device=device)
    halves = memory[:, 1].normal_().split([key_heads * PAGE * key, key_heads * PAGE * value], 1)
    table = torch.tensor([[7, 2, 5, 1], [3, 8, 0, 0]], dtype=torch.int32, device=device)
    query = torch.randn(4, heads, key, device=device).to(dtype)
    return query, *(each.unflatten(1, (key_heads, PAGE, -1)) for each in halves), table


def by_definition(query, keys, values, sight, scoring):
    found = []
    for own, row, first, last in zip(query.double(), *sight[1:], strict=True):
        seen = [
            each[sight.table[row]].transpose(0, 1).flatten(1, 2)[:, first : last + 1]
            for each in (keys, values)
        ]
        key, value = (each.double().repeat_interleave(len(own) // len(each), 0) for each in seen)
        scores = torch.einsum("hd,hsd->hs", own, key) * scoring.scale
        weights = ((scores / scoring.cap).tanh() * scoring.cap if scoring.cap else scores).exp()
        total = weights.sum(-1) + (0 if scoring.sinks is None else scoring.sinks.double().exp())
        found.append(torch.einsum("hs,hsd->hd", weights / total[:, None], value))
    return torch.stack(found).to(query.dtype)


@pytest.mark.parametrize("way", [pytest.param("triton", marks=needs_triton), "cpu", "torch"])
@pytest.mark.parametrize(
    ("dtype", "shape", "cap", "has_sinks"),
    [
        (torch.float32, (6, 2, 24, 16), 0.0, False),
        (torch.float32, (4, 2, 16, 16), 1.5, True),
        (torch.bfloat16, (8, 1, 128, 128), 0.0, False),
        (torch.bfloat16, (2, 2, 64, 64), 0.0, True),
    ],
)
def test_each_token_attends_to_its_own_stretch(way, dtype, shape, cap, has_sinks):
    attend, device = WAYS[way]
    *tensors, table = given(dtype, device, *shape)
    sight = Sight(table, *torch.tensor([[0, 1, 0, 1], [0, 0, 45, 31], [127, 0, 100, 32]], device=device))
    scoring = Scoring(
        shape[2] ** -0.5, cap, torch.randn(shape[0], device=device).to(dtype) if has_sinks else None
    )
    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    found, expected = attend(*tensors, sight, scoring), by_definition(*tensors, sight, scoring)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("cap", [0.0, 1.5])
def test_a_piece_is_the_same_a_few_tokens_at_a_time(monkeypatch, cap):
    for name in ("_MOST_SCORES", "_MOST_HOST_SCORES"):
        monkeypatch.setattr(attention, name, 3 * 2 * 3 * PAGE)
    *tensors, table = given(torch.float32, DEVICE, 4, 2, 16, 16)
    lasts = torch.arange(94, 98, device=DEVICE)
    given_too = Sight(table, 0 * lasts, lasts - 40, lasts), Scoring(0.25, cap)
    found = attention.attend_gathered(*tensors, *given_too, 1, 3)
    torch.testing.assert_close(found, by_definition(*tensors, *given_too))


def test_threads_share_the_cpus_work(monkeypatch):
    monkeypatch.setattr(cpu_attention, "_THREAD_PRODUCTS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    *tensors, table = given(torch.float32, "cpu", 4, 2, 16, 16)
    given_too = Sight(table, *torch.tensor([[0, 1, 0, 1], [0] * 4, [127, 9, 50, 63]])), Scoring(0.25)
    torch.testing.assert_close(
        cpu_attention.attend_in_place(*tensors, *given_too), by_definition(*tensors, *given_too)
    )


@needs_triton
def test_the_trial_tells_a_right_kernel_from_a_wrong_one():
    like = torch.empty(4, 16, dtype=torch.bfloat16, device=DEVICE)
    assert attention.is_right(attention.attend_in_place, like, 2, 16, 0.0)
    assert not attention.is_right(
        lambda query, *more: attention.attend_in_place(2 * query, *more), like, 2, 16, 0.0
    )
