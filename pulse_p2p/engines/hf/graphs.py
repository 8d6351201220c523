"""Replays the decoding step as a CUDA graph, since launching its kernels takes longer than they run.

A graph knows tensors by their addresses. It sees an update that is written in place, and must be dropped when
the cache moves. There is one for each of a few numbers of rows, and a step is padded to the next.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from pulse_p2p.engines.hf.passes import Inputs, Piece

_LEAST_PAGES = 1024  # in a row of a graph's tables. A longer row needs another graph.

Step = Callable[[], torch.Tensor]
Capture = Callable[[Step], Step]


class Graphs:
    def __init__(self, capture: Capture, device: torch.device) -> None:
        self._capture, self._device = capture, device
        self._graphs: dict[tuple[int, int], tuple[Inputs, Step]] = {}

    def clear(self) -> None:
        self._graphs.clear()

    def run(self, forward: Callable[[Inputs], torch.Tensor], pieces: Sequence[Piece]) -> torch.Tensor:
        """`forward` is the same each time. If it cannot be captured, this raises, and no row has changed."""
        count = len(pieces)
        rows = _power_of_two(count) if count <= 8 else count + -count % (8 if count <= 32 else 16)
        given = Inputs.of(pieces, rows - count)
        tables, _, width = given.tables.shape
        if (key := (rows, max(_power_of_two(width), _LEAST_PAGES))) not in self._graphs:
            # All zeros are all padding, so the passes that come before a capture write only page 0.
            zeros = torch.zeros_like(given.numbers), given.tables.new_zeros(tables, *key), 0 * given.states
            inputs = Inputs(*zeros).to(self._device)
            self._graphs[key] = inputs, self._capture(lambda: forward(inputs))
        fixed, replay = self._graphs[key]
        fixed.numbers.copy_(given.numbers)
        fixed.tables[:, :, :width].copy_(given.tables)
        fixed.states.copy_(given.states)
        return replay()[:count].clone()  # the graphs share their memory


def capture_on(device: torch.device) -> Capture | None:
    return _CudaCapture(device) if device.type == "cuda" else None


class _CudaCapture:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        # The next graph shares this one's memory. It is kept even when dropped, or that would be freed.
        self._last: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Step) -> Step:
        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            step()  # compiles kernels, and lets libraries set themselves up
            if self._last is None:
                with _never_waiting():
                    step()
            self._stream.synchronize()
            torch.cuda.empty_cache()  # a graph has memory of its own, and a capture cannot free any
            graph, pool = torch.cuda.CUDAGraph(), self._last.pool() if self._last else None
            # Another thread may be uploading the next version's changes.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                logits = step()
            finally:
                graph.capture_end()
        self._last = graph

        def replay() -> torch.Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return logits

        return replay


@contextmanager
def _never_waiting() -> Iterator[None]:
    """A capture would fail at a wait too, but could leave torch's allocator unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")  # "error" would raise in other threads
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if any("called a synchronizing" in str(each.message) for each in seen):
        raise NotImplementedError("this model's step waits for the GPU")


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
