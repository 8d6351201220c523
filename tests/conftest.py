import atexit
import gc
import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from tests.support import forks

# Must be set before Triton is imported, by anything.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

for name in [name for name in os.environ if name.startswith("PULSE_")]:
    del os.environ[name]

# These start first. Last, each would keep one core busy alone.
LONGEST = ("test_swarm", "test_docs", "test_kernels", "test_simulator", "test_gpu", "test_packaging")


def pytest_addoption(parser):
    parser.addoption("--engine", help="the one engine for the conformance suite")
    parser.addoption("--engine-python", type=Path, help="an environment with the real one")
    parser.addoption("--engine-args", help="further arguments for it")
    parser.addoption("--engine-device", help="as `pulse serve --device`; cpu for an engine's CPU build")


def pytest_configure(config):
    """A fork cannot use CUDA, and on macOS it is not safe at all."""
    if sys.platform == "linux" and not torch.cuda.is_available() and not hasattr(config, "workerinput"):
        (stack := ExitStack()).enter_context(forks.servers())
        config.add_cleanup(stack.close)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """Workers are forks too, so the libraries are imported once and the kernels are compiled once."""
    for spec in specs:
        spec.python = shlex.join([*forks.prefix(), sys.executable])


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in LONGEST)
    for item in items:
        if "nodes" in item.fixturenames:
            item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Keeps daemons out of the quick tests, and out of their fixtures. Mark a test that needs one as slow."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("slow") and (daemon := sys.modules.get("pulse_p2p.net.daemon")):
            patch.setattr(daemon, "_spawn", None)
        return (yield)


@pytest.fixture
def nodes(tmp_path):
    from tests.support.nodes import Nodes  # here, so that the cuda_ops tests need only torch and Triton

    with Nodes(tmp_path) as running:
        yield running


@pytest.fixture
def nobody_is_late(monkeypatch):
    """For a test of who gets which work, which a pause of the machine would otherwise move to another."""
    for name in ("_MARGIN_SECONDS", "_UNMEASURED_SECONDS"):
        monkeypatch.setattr(f"pulse_p2p.rollouts.trainer.scheduling.lateness.{name}", 1000)


def pytest_runtest_logfinish():
    """Or each full collection, of which unloading a model makes one, would go through every library."""
    gc.collect()
    gc.freeze()


gc.set_threshold(20_000)  # the collection after each test is nearly enough
atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks
