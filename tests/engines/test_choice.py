"""What a volunteer is told, and where its weights lie, when other programs take its card or its disk."""

from unittest.mock import Mock

import pytest

from pulse_p2p.engines import catalog
from pulse_p2p.engines.cards import Card, Hardware
from pulse_p2p.engines.llama.device import Device
from pulse_p2p.errors import EngineError
from pulse_p2p.nodes.housing import Housing
from tests.support.manifests import qwen3_8b

GB = 10**9


@pytest.fixture
def busy_card(monkeypatch):
    hardware = Hardware((Card("RTX 3060", 12 * GB, 3 * GB),))
    monkeypatch.setattr(catalog, "is_installed", lambda: True)
    monkeypatch.setattr(catalog, "find_device", lambda _: Device(0, "RTX 3060", hardware))


def test_with_llama_cpp_alone_a_busy_card_is_not_blamed_on_torch(busy_card, monkeypatch):
    monkeypatch.setattr(catalog, "engine_device", Mock(side_effect=EngineError("torch is a CPU build.")))
    with pytest.raises(EngineError, match=r"3\.00 GB free\. Close what else uses the card\.$"):
        catalog.Chosen(None).choose(qwen3_8b(group=32))


def test_a_card_that_was_busy_at_the_start_is_measured_again_before_a_refusal(busy_card, monkeypatch):
    monkeypatch.setattr(catalog, "_FRESH_SECONDS", 0)
    monkeypatch.setattr(catalog.LlamaEngine, "admit", Mock())
    chosen, info = catalog.Chosen("llama.cpp"), Mock(manifest=qwen3_8b(group=32))
    with pytest.raises(EngineError, match="Close what else uses the card"):
        chosen.admit(info)
    idle = Hardware((Card("RTX 3060", 12 * GB, 11 * GB),))
    monkeypatch.setattr(catalog, "find_device", lambda _: Device(0, "RTX 3060", idle))
    chosen.admit(info)
    assert chosen.hardware == idle


def test_a_shutdown_reaches_an_engine_that_is_yet_to_be_chosen(busy_card):
    (chosen := catalog.Chosen(None, "cpu")).interrupt()
    assert chosen.name == "transformers" and chosen._engines[1]._is_interrupted


@pytest.mark.parametrize("is_resting", [True, False])
def test_a_disk_that_has_filled_up_does_not_bring_the_weights_into_memory(is_resting):
    housing, manifest = Housing(12 * GB, None), qwen3_8b(group=32)
    budget = housing.prepare(manifest, 0, 100 * GB)
    housing.is_resting, housing.room = is_resting, 15 * GB
    assert budget.is_on_disk and housing.plan(manifest.model_bytes) == budget


def test_a_disk_that_has_been_cleared_lets_a_pause_give_the_memory_back():
    housing, manifest = Housing(12 * GB, None), qwen3_8b(group=32)
    assert not housing.prepare(manifest, 0, 15 * GB).is_on_disk
    housing.is_resting, housing.room = True, 100 * GB
    assert housing.plan(manifest.model_bytes).is_on_disk
