"""What a step of the default engine costs on one thread: with a long context, with `top_p`, and in memory.

The models have random weights, so that no rollout ends early. Those that are compared take turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from random import Random
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from benchmark import table
from benchmark.memory import process_bytes
from pulse_p2p.engines.catalog import make_engine
from pulse_p2p.records.work import Row, Sampling

_ROOT, _RELEASE = Path(__file__).parents[2], "445bd2f"
_SMALL, _LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
_PLACES, _CONTEXT, _VOCABULARY, _ROUNDS = 32, 2000, 150_000, 21
_TINY = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}


def report(work: Path) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=work) as release:
        archive = subprocess.check_output(["git", "archive", _RELEASE, "pulse_p2p", "cuda_ops"], cwd=_ROOT)
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        _long_context({"today's": str(_ROOT), _RELEASE: release})
    _top_p()
    table.heading("a prompt of", "adds to the peak")
    for length in (6_000, 60_000):
        with _worker(str(_ROOT), "memory", str(length)) as worker:
            table.row(f"{length:,} tokens", f"{float(worker.communicate()[0]) / 1e6:.0f} MB")


def _long_context(sources: dict[str, str]) -> None:
    def step(worker: Any) -> float:
        print(file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    with ExitStack() as stack:
        workers = [stack.enter_context(_worker(source, "steps")) for source in sources.values()]
        reading = [*map(step, workers)]
        steps = _medians(lambda: map(step, workers))
    table.heading("engine", "reading the prompts", "a step", "tokens a second", "of the release's")
    for name, read, seconds in zip(sources, reading, steps, strict=True):
        rates = f"{_PLACES / seconds:.1f}", f"**{steps[-1] / seconds:.2f}**"
        table.row(name, f"{read:.0f} s", f"{1000 * seconds:.0f} ms", *rates)


def _top_p() -> None:
    from pulse_p2p.engines.drawing.sampling import Place, choose  # which the release lacks

    engine = _running(transformers.AutoConfig.from_pretrained(_LARGER, vocab_size=_VOCABULARY), 16)
    noise, plain = torch.randn(_PLACES, _VOCABULARY), Sampling(1)
    cut, seeds = replace(plain, top_p=0.95), Random(0)
    table.heading("scores", "tokens inside `top_p`", "a step", "`top_p=0.95` adds", "of the step")
    for name, spread in (("flat, as with random weights", 0.6), ("peaked", 5)):
        scores = (spread * noise).bfloat16().float()

        def times(scores: torch.Tensor = scores) -> Iterator[float]:
            places = [Place(seeds.getrandbits(62), (), 0, 1) for _ in scores]
            yield _seconds(engine.step)
            yield _seconds(choose, scores, cut, places) - _seconds(choose, scores, plain, places)

        step, added = _medians(times)
        inside = (scores.softmax(-1).sort(descending=True).values.cumsum(-1) < cut.top_p).sum(-1).median()
        table.row(
            name, f"{inside:,}", f"{1000 * step:.0f} ms", f"{1000 * added:.1f} ms", f"**{added / step:.1%}**"
        )


def _medians(times: Callable[[], Iterator[float]]) -> list[float]:
    return [statistics.median(own) for own in zip(*([*times()] for _ in range(_ROUNDS)), strict=True)]


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def _worker(source: str, *arguments: str) -> subprocess.Popen[str]:
    environment = os.environ | {"PYTHONPATH": f"{source}:{_ROOT}/scripts", "OMP_NUM_THREADS": "1"}
    command, pipe = [sys.executable, "-m", "benchmark.decoding", *arguments], subprocess.PIPE
    return subprocess.Popen(command, cwd=source, env=environment, stdin=pipe, stdout=pipe, text=True)


def _engine(model: Any) -> Any:
    """Today's batcher takes the calls that the release's engine does."""
    engine: Any = make_engine("transformers", "cpu", _PLACES)
    if not hasattr(engine, "sync"):
        from pulse_p2p.engines.hf.batcher import Batcher

        return Batcher(model, _PLACES)
    engine.version, engine.loaded = 1, SimpleNamespace(model=model)
    return engine


def _running(config: Any, length: int) -> Any:
    """An engine whose places are full of rows that have read prompts of this length, each its own."""
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    engine = _engine(model)
    _read(engine, [Random(n).choices(range(config.vocab_size), k=length) for n in range(_PLACES)], 400)
    return engine


def _read(engine: Any, prompts: list[list[int]], tokens: int) -> None:
    for number, prompt in enumerate(prompts):
        engine.add(number, Row(tuple(prompt), number, Sampling(tokens)))
    while len([part.tokens for part in engine.step()]) < len(prompts):
        pass


def _steps() -> None:
    """Answers each line with the processor time of a step, and the first with that of reading the prompts."""
    engine = _running(transformers.AutoConfig.from_pretrained(_SMALL), _CONTEXT)
    seconds = time.process_time()
    for _ in sys.stdin:
        print(seconds or _seconds(engine.step), flush=True)
        seconds = 0


def _memory(length: int) -> None:
    """gpt-oss has both a sliding window and eager attention."""
    engine = _running(transformers.AutoConfig.for_model("gpt_oss", **_TINY), 1)
    for number in range(_PLACES):
        engine.abort(number)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = process_bytes("self", "VmHWM")
    _read(engine, [[1] * length], 2)
    print(process_bytes("self", "VmHWM") - before)


if __name__ == "__main__":
    _steps() if sys.argv[1] == "steps" else _memory(int(sys.argv[2]))
