"""What `publish` costs each of four ranks on a CPU, beside one process that has the whole model.

All five are on one core, where no thread interrupts another as it wakes: gloo's would spin on a lock that the
interrupted one holds. The one process and the ranks take turns, since the speed of memory drifts.

The rows for ZeRO-3 need DeepSpeed to be installed.
"""

import multiprocessing
import os
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import pulse_p2p
from benchmark import table
from benchmark.memory import mark, process_bytes
from pulse_p2p.checkpoints.sharded import Shard
from pulse_p2p.machine import release_free_memory
from pulse_p2p.nodes.events import Event
from pulse_p2p.text import size

_RANKS, _STEPS = 4, 11
_SHARED = {"vocab_size": 32000, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
_MODELS: dict[str, dict[str, Any]] = {
    "tiny": {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64},
    "0.5B": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 8},
    "1.4B": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 6}  # Qwen3-8B's layers
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
    "0.4B mixture": {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 2}
    | {"model_type": "qwen3_moe", "num_experts": 24},
}


class Case(NamedTuple):
    model: str
    sharding: str
    dtype: torch.dtype  # that it is trained in
    quantize: str


_CASES = [
    Case("0.5B", "FSDP2", torch.bfloat16, "none"),
    Case("0.5B", "FSDP2", torch.bfloat16, "int8"),
    Case("0.5B", "ZeRO-3", torch.bfloat16, "none"),
    Case("0.4B mixture", "FSDP2", torch.float32, "none"),
    Case("1.4B", "FSDP2", torch.bfloat16, "none"),
]


class Costs(NamedTuple):
    seconds: float  # of processor time, in the median step
    in_gloo: float  # of those, on gloo's threads
    sent: float  # bytes, in that
    memory: int  # the most that it has added, over the first version and all steps
    fixed: int  # what a tiny model had added before
    events: list[Event]


def report(work: Path) -> None:
    times = "one process", "the sender", "the slowest other rank", "of the sender's, in gloo"
    memories = "another rank's memory", "the sender's, beyond one process's", "libraries"
    table.heading("model", "changed", "sent between ranks", *times, *memories)
    for case in (case for case in _CASES if case.sharding != "ZeRO-3" or find_spec("deepspeed")):
        single, sender, *others = _run(case, work)
        last: Any = sender.events[-1]
        shard = 2 * sum(each.numel() for each in _empty(case).parameters()) / _RANKS
        table.row(
            f"{case.model}, {case.sharding}, {case.dtype}, {case.quantize}",
            f"{last['changed']:.2%}",
            f"**{sum(each.sent for each in (sender, *others)) / last['full_bytes']:.1%}**",
            f"{1000 * single.seconds:.0f} ms",
            *(
                f"{1000 * seconds:.0f} ms, **{seconds * _RANKS / single.seconds:.2f}**"
                for seconds in (sender.seconds, max(each.seconds for each in others))
            ),
            f"{1000 * sender.in_gloo:.0f} ms",
            f"**{max(each.memory for each in others) / shard:.2f}**",
            f"{(sender.memory - single.memory) / shard:.2f}",
            size(max(each.fixed for each in others)),
        )


def _run(case: Case, work: Path) -> list[Costs]:
    """Of the one process, and then of each rank."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "pulse_p2p.nodes.trainer.publisher"])
    places = [(0, 1), *((rank, _RANKS) for rank in range(_RANKS))]
    with (
        tempfile.TemporaryDirectory(dir=work) as folder,
        context.Manager() as manager,
        ProcessPoolExecutor(len(places), context) as pool,
    ):
        turn = manager.Barrier(len(places), timeout=600)
        running = [pool.submit(_rank, case, rank, size, f"{folder}/{size}", turn) for rank, size in places]
        return [each.result() for each in running]


def _rank(case: Case, rank: int, ranks: int, folder: str, turn: threading.Barrier) -> Costs:
    os.makedirs(folder, exist_ok=True)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so the calling thread does all of `publish`
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "RANK": f"{rank}", "LOCAL_RANK": f"{rank}"}
    os.environ |= {"WORLD_SIZE": f"{ranks}", "DS_ACCELERATOR": "cpu"}
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=ranks, rank=rank)
    model, tiny = (_model(each, ranks) for each in (case, case._replace(model="tiny")))
    threads = list(Path("/proc/self/task").iterdir())  # its own, and gloo's
    fixed = _steps(tiny, case, f"{folder}/tiny", threads, 2, turn).memory
    return _steps(model, case, f"{folder}/home", threads, _STEPS, turn)._replace(fixed=fixed)


def _steps(
    model: Any, case: Case, home: str, threads: list[Path], count: int, turn: threading.Barrier
) -> Costs:
    events, used = list[Event](), []
    release_free_memory()
    before = mark("self")
    options: Any = {"quantize": case.quantize, "merge": False, "on_event": events.append}
    with pulse_p2p.Publisher(home, "127.0.0.1:0", torch.bfloat16, **options) as publisher:
        for step in range(count + 1):
            _train(model)
            for size_in_turn in (1, _RANKS):
                turn.wait()
                if size_in_turn == dist.get_world_size():
                    began = _used(threads)
                    pending = publisher.publish(model, step)
                    used.append(_used(threads) - began)
                    pending.result()
            turn.wait()
    memory = process_bytes("self", "VmHWM") - before
    seconds, in_gloo, sent = np.median(used[1:], 0)
    return Costs(seconds, in_gloo, sent, memory, 0, events)


def _used(threads: list[Path]) -> np.ndarray:
    """Their processor time, the other threads' part of that, and the bytes that they have written."""
    written = sum(int(re.findall(r"wchar: (\d+)", (each / "io").read_text())[0]) for each in threads)
    others = (each for each in threads if int(each.name) != threading.get_native_id())
    seconds = sum(int((each / "schedstat").read_text().split()[0]) for each in others) / 1e9
    return np.array([seconds + time.thread_time(), seconds, written])


def _empty(case: Case) -> Any:
    config = transformers.AutoConfig.for_model(**{"model_type": "qwen3"} | _SHARED | _MODELS[case.model])
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=case.dtype)


def _model(case: Case, ranks: int) -> Any:
    model = _empty(case)
    if ranks > 1 and case.sharding == "ZeRO-3":
        config = {"train_batch_size": ranks, "zero_optimization": {"stage": 3}, "bf16": {"enabled": True}}
        deepspeed = import_module("deepspeed")
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would compile that
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = type(model)(model.config)
    else:
        for module in [*model.model.layers, model] if ranks > 1 else ():
            fully_shard(module)
        model.to_empty(device="cpu")
        model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    pattern = 0.02 * torch.randn(1_000_003)
    for part in (part for tensor in _local(model) for part in tensor.split(len(pattern))):
        part.copy_(pattern.roll(int(torch.randint(len(pattern), ())))[: len(part)])
    return model


def _local(model: Any) -> list[torch.Tensor]:
    return [tensor.view(-1) for tensor in Shard(dict(model.named_parameters())).local.values()]


def _train(model: Any) -> None:
    """Moves 1% of the weights towards zero, by about two codes."""
    for part in (part for tensor in _local(model) for part in tensor.split(1 << 22)):
        chosen = torch.randint(len(part), [len(part) // 100])
        part[chosen] -= 0.0007 * part[chosen].sign()
