"""Where trainers put a step's weights, and how to tell that they have finished writing them.

verl        global_step_N/actor/huggingface/, or actor/model/huggingface/ with Megatron; no actor/ for SFT
OpenRLHF    global_stepN_hf/, by default inside checkpoints_ppo_ray/
prime-rl    broadcasts/step_N/ or weights/step_N/, perhaps inside a run's folder; a file STABLE comes last
SkyRL       global_step_N/policy/
slime       a name that the user chooses, with the rollout's number; weight_vN/ for its sync through disk
torchtune   epoch_N/ or step_N/, inside policy/ for PPO
Axolotl     checkpoint-N/, as every trainer built on transformers' own
"""

import re
from collections.abc import Iterator
from pathlib import Path

from pulse_p2p.checkpoints.checkpoint import INDEX, PICKLE_WEIGHTS

STABLE = "STABLE"

_STEP = re.compile(
    r"(?!\.|tmp|best_global_step\d+_hf)(?:(?:.*[-_])?(?:checkpoint|ckpt|step|iter|epoch|rollout|hf|weight_v)[-_]?)?"
    r"([0-9]{1,18})(?:_hf|\.safetensors|\.pt|\.pth|\.bin|\.ckpt)?",
    re.IGNORECASE,
)
# Inside a step's folder. An adapter comes first, since the weights beside it may or may not be merged.
_INSIDE = (
    "actor/lora_adapter",
    "actor/model/huggingface/adapter",
    "actor/model/huggingface",
    "actor/huggingface",
    "lora_adapters",
    "lora_adapter",
    "model/huggingface",
    "huggingface",
    "policy",
)
# Inside an output folder, beside any steps of its own. Only the first with weights is followed.
_BELOW = ("broadcasts", "*/broadcasts", "weights", "policy", "checkpoints_ppo_ray")


def step_of(path: Path) -> int | None:
    return int(match[1]) if (match := _STEP.fullmatch(path.name)) else None


def holds_weights(path: Path) -> bool:
    """Whether a file, by its name, is part of the checkpoint that its folder is."""
    is_weights = (
        path.name.endswith(".safetensors") or path.name == INDEX or PICKLE_WEIGHTS.fullmatch(path.name)
    )
    return bool(is_weights) and step_of(path) is None


def children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def places(path: Path) -> Iterator[tuple[Path, int | None]]:
    """Each checkpoint in a folder, or the folder itself, with its step. Some may be unfinished."""
    yield from _steps(path)
    yield from next(filter(_has_weights, map(_steps, _below(path))), [])
    if path.is_file() or any(map(holds_weights, children(own := weights_folder(path)))):
        yield path if path.is_file() else own, step_of(path.absolute())


def other_runs(path: Path) -> list[Path]:
    """The folders inside `path` that hold checkpoints, and are not followed."""
    followed = set(_below(path))
    inside = (child for child in children(path) if step_of(child) is None and child not in followed)
    return [child for child in inside if _has_weights(_steps(child))]


def awaited_marker(checkpoint: Path) -> Path | None:
    """The file that its trainer has yet to write, if it is one that writes any."""
    step = checkpoint.parent if checkpoint.name == "lora_adapters" else checkpoint
    if step_of(step) is None or not step.is_dir() or (step / STABLE).exists():
        return None
    is_marked = step.parent.name == "broadcasts" or any(step.parent.glob(f"step_*/{STABLE}"))
    return step / STABLE if is_marked else None


def is_of_prime_rl(folder: Path) -> bool:
    """Whether it is prime-rl's output folder, its run's, or that of its broadcasts."""
    return folder.name == "broadcasts" or any(
        (folder / each).is_dir() for each in ("broadcasts", "run_default")
    )


def _steps(folder: Path) -> list[tuple[Path, int | None]]:
    return [
        (weights_folder(child), step) for child in children(folder) if (step := step_of(child)) is not None
    ]


def _below(folder: Path) -> Iterator[Path]:
    for pattern in _BELOW:
        if len(found := list(folder.glob(pattern))) == 1:  # of several runs, the user must name one
            yield found[0]


def _has_weights(steps: list[tuple[Path, int | None]]) -> bool:
    return any(holds_weights(file) for folder, _ in reversed(steps) for file in children(folder))


def weights_folder(folder: Path) -> Path:
    names = {child.name for child in children(folder)}
    inner = (folder / each for each in _INSIDE if each.partition("/")[0] in names)
    is_own = any(name.endswith(".safetensors") for name in names)
    return next((each for each in inner if each.is_dir() and (not is_own or "adapter" in each.name)), folder)
