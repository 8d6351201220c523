"""Which card is used and what it is refused, on made-up machines."""

import json
from types import SimpleNamespace

import pytest
import torch

from pulse_p2p.engines import cards, catalog, drivers
from pulse_p2p.engines.catalog import SERVERS, Chosen, make_engine
from pulse_p2p.engines.fit import TooLarge
from pulse_p2p.engines.llama import device as llama_device
from pulse_p2p.engines.servers import edits, installation
from pulse_p2p.errors import EngineError, Unservable
from pulse_p2p.records.files import pack_files
from pulse_p2p.records.layout import Layout, TensorSpec
from tests import ROOT
from tests.support.manifests import qwen3_8b

GB = 10**9
RTX_4090 = ["RTX 4090", 25 * GB, 24 * GB, 8, [0, 9, 0]]
RTX_3060 = ["RTX 3060", 12 * GB, 11 * GB, 8, [0, 1, 0]]
RTX_4060 = ["RTX 4060", 8 * GB, 7 * GB, 8, [0, 0, 0]]
T4 = ["T4", 16 * GB, 15 * GB, 7, [0, 2, 0]]
EMBEDDING = 128256 * 4096 * 2


def llama(dtype="BF16", **more):
    """Of 8 billion weights."""
    config = {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "max_position_embeddings": 131072,
    }
    files = {"config.json": json.dumps(config | more).encode()}
    specs = [
        TensorSpec(f"{name}.weight", dtype, (128256, 4096)) for name in ("lm_head", "model.embed_tokens")
    ]
    specs += [TensorSpec(f"model.layers.{n}.weight", dtype, (53248, 4096)) for n in range(32)]
    return SimpleNamespace(served=Layout.of(specs, {}), files=lambda: files, files_blob=pack_files(files))


@pytest.fixture
def machine(monkeypatch, tmp_path):
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(drivers, "ROOT", tmp_path)

    def with_cards(*found):
        """In CUDA's order."""
        seen = {"release": "", "has_gpu": bool(found), "cards": found, "torch": ["CPU", ""]}
        monkeypatch.setattr(installation, "_look", lambda *_: seen)
        properties = [
            SimpleNamespace(name=name, total_memory=total, major=major, is_integrated=0)
            for name, total, _, major, _ in found
        ]
        for each, card in zip(properties, found, strict=True):
            each.pci_domain_id, each.pci_bus_id, each.pci_device_id = card[4]
        made_up = {
            "is_available": lambda: bool(found),
            "device_count": lambda: len(found),
            "current_device": lambda: 0,
            "get_device_properties": properties.__getitem__,
            "get_device_name": lambda device: found[device.index or 0][0],
            "mem_get_info": lambda index: found[index][2:0:-1],
        }
        for name, function in made_up.items():
            monkeypatch.setattr(torch.cuda, name, function)
        accelerator = torch.device("cuda") if found else None
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: accelerator)
        monkeypatch.setattr(cards, "choose_device", torch.device)
        monkeypatch.setattr(llama_device, "_gpus", lambda: [(*card[:3], False) for card in found])

    return with_cards


def flags(name, arguments="", info=None):
    words = installation.find(SERVERS[name], None, arguments, None).all_arguments(info or llama())
    assert len(set(words[::2])) == len(words[::2])
    return dict(zip(words[::2], words[1::2], strict=True))


def fitting(name, arguments=None, has_served=False, **model):
    chosen = Chosen(name, None, None, None, arguments)
    chosen.has_served = has_served
    return chosen.choose(qwen3_8b(**model))


@pytest.mark.parametrize("name", ["transformers", *SERVERS])
def test_a_card_that_cannot_serve_the_model_is_refused_with_the_remedy(machine, name):
    for card, error, words in [
        (T4, Unservable, "at least 1[67].. GB.*T4 has 16.0 GB"),
        (["V100", 34 * GB, 33 * GB, 7, [0, 1, 0]], Unservable, "bf16, which .* on the V100.*publish fp16"),
        (RTX_3060, Unservable, "at least 1[67].. GB.*RTX 3060 has 12.0 GB.*int8"),
        ([*RTX_4090[:2], 9 * GB, *RTX_4090[3:]], EngineError, "9.00 GB free.*Close"),
    ]:
        machine(card)
        with pytest.raises(error, match=words):
            fitting(name)
    fitting(name, has_served=True)  # now it is the engine itself that fills the card
    machine(["V100", 34 * GB, 33 * GB, 7, [0, 1, 0]])
    fitting(name, dtype="F16")


@pytest.mark.parametrize(
    ("found", "model", "remedies"),
    [
        ([RTX_3060], {}, ["int8"]),
        ([RTX_3060], {"group": 32}, ["--engine llama.cpp"]),
        ([RTX_3060], {"family": "gemma3"}, []),
        ([RTX_3060], {"family": "gemma3", "group": 32}, []),
        ([RTX_4060], {}, []),
        ([RTX_4060], {"group": 32}, []),
        ([RTX_4060, RTX_4090], {}, ["--device cuda:1"]),
        ([RTX_3060, RTX_3060], {}, ["--tensor-parallel-size 2", "int8"]),
        ([RTX_4060, RTX_4060], {}, []),
    ],
)
def test_only_remedies_that_work_are_suggested(machine, found, model, remedies):
    machine(*found)
    with pytest.raises(TooLarge, match="pulse join") as caught:
        fitting("transformers", **model)
    all_remedies = ("--device cuda:1", "--tensor-parallel-size 2", "--engine llama.cpp", "int8")
    assert [each for each in all_remedies if each in str(caught.value)] == remedies
    assert caught.value.fits_with_int8 == ("int8" in remedies)


@pytest.mark.parametrize(
    ("card", "group", "engine", "context"),
    [
        (RTX_4090, 32, "transformers", 38_000),
        (RTX_3060, 32, "llama.cpp", 13_000),
        (T4, 32, "llama.cpp", 35_000),
    ],
)
def test_llama_cpp_is_chosen_where_nothing_else_fits(machine, card, group, engine, context):
    machine(card)
    chosen, found = fitting(None, group=group)
    assert (chosen.name, found.context) == (engine, context)
    assert found.host < 0.7 * GB


def test_llama_cpp_needs_no_cuda_build_of_torch_and_says_what_other_families_need(machine, monkeypatch):
    machine()
    monkeypatch.setattr(drivers, "makers", lambda: ["NVIDIA"])
    with pytest.raises(EngineError, match="torch is a CPU build"):
        Chosen(None)
    with pytest.raises(EngineError, match=r"finds no GPU.*--device cpu"):
        Chosen("llama.cpp")
    monkeypatch.setattr(
        llama_device, "_gpus", lambda: [("Built in", 30 * GB, 30 * GB, True), (*RTX_3060[:3], False)]
    )
    assert fitting(None, group=32)[0].device_name == "RTX 3060"
    with pytest.raises(Unservable, match=r"family \(gemma3\).*Install torch's CUDA build"):
        fitting(None, family="gemma3")
    with pytest.raises(EngineError, match=r"gpu:0 \(Built in\), gpu:1"):
        Chosen("llama.cpp", "gpu:2")


def test_a_device_that_torch_does_not_know_is_refused_with_one_that_it_does():
    with pytest.raises(EngineError, match=r"no device 'gpu:1'. Give --device cpu, or one like cuda:0"):
        cards.engine_device("gpu:1")


def test_without_a_card_the_hosts_memory_decides(machine, monkeypatch):
    machine()
    for free, engine in [(30, "transformers"), (13, "llama.cpp")]:
        monkeypatch.setattr(catalog, "free_memory", lambda free=free: free * GB)
        assert fitting(None, group=32)[0].name == engine
    with pytest.raises(TooLarge, match=r"13\.0 GB is free.*int8"):
        fitting(None)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vllm", "--tensor-parallel-size 2"),
        ("vllm", "-pp=2"),
        ("vllm", "-q fp8"),
        ("vllm", "--cpu_offload_gb 8"),
        ("sglang", "--tp 2"),
        ("sglang", "--quantization=fp8"),
    ],
)
def test_arguments_that_make_a_model_fit_are_reckoned_with(machine, name, arguments):
    machine(RTX_3060, RTX_3060)
    fitting(name, arguments)
    with pytest.raises(Unservable, match="RTX 3060 has"):
        fitting(name, arguments, dtype="F32")


def test_every_card_of_a_split_model_is_checked(machine):
    machine(RTX_4090, T4)
    fitting("vllm")
    fitting("vllm", "-tp 2 --dtype half")
    with pytest.raises(Unservable, match="T4"):
        fitting("vllm", "-tp 2")
    with pytest.raises(EngineError, match="need 4 cards"):
        make_engine("vllm", arguments="-tp 2 -pp 2")


@pytest.mark.parametrize("name", ["transformers", *SERVERS])
def test_cards_go_by_the_numbers_of_nvidia_smi_and_the_default_is_the_fastest(machine, monkeypatch, name):
    machine(RTX_4090, RTX_3060)
    names = [make_engine(name, device).device_name for device in (None, "cuda:0", "cuda:1")]
    assert names == ["RTX 4090", "RTX 3060", "RTX 4090"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")  # the user's own order
    assert make_engine(name, "cuda:1").device_name == "RTX 3060"


@pytest.mark.parametrize(("device", "visible"), [(None, "1,0"), ("cuda:0", "0"), ("cuda:1", "1")])
def test_a_server_is_shown_its_cards_by_those_numbers(machine, device, visible):
    machine(RTX_4090, RTX_3060)
    environment = installation.find(SERVERS["vllm"], None, None, device).environment
    assert (environment["CUDA_DEVICE_ORDER"], environment["CUDA_VISIBLE_DEVICES"]) == ("PCI_BUS_ID", visible)
    with pytest.raises(EngineError, match="no GPU at cuda:2"):
        make_engine("vllm", "cuda:2")


@pytest.mark.parametrize(
    ("name", "flag", "whole"),
    [("vllm", "--gpu-memory-utilization", 25 * GB), ("sglang", "--mem-fraction-static", 24 * GB)],
)
def test_an_8b_model_on_a_24_gb_card_has_a_cache_and_room_for_updates(machine, name, flag, whole):
    machine(RTX_4090)
    taken = float(flags(name)[flag]) * whole
    assert 24 * GB - taken > edits.room(llama().served) > EMBEDDING
    assert taken - llama().served.nbytes > 4.5 * GB
    assert flags(name, f"{flag} 0.5")[flag] == "0.5"


def test_vllm_takes_the_length_that_fits_unless_it_is_given_one(machine):
    machine(RTX_4090)
    assert flags("vllm")["--max-model-len"] == "auto"
    assert "--max-model-len" not in flags("vllm", "--max_model_len 5000")


@pytest.mark.parametrize(("name", "flag"), [("vllm", "--moe-backend"), ("sglang", "--moe-runner-backend")])
def test_experts_stay_in_the_checkpoints_order_unless_they_are_quantised(machine, name, flag):
    machine(RTX_4090)
    assert flags(name)[flag] == "triton" and flags(name, f"{flag} other")[flag] == "other"
    assert flag not in flags(name, "--quantization fp8")
    assert flag not in flags(name, info=llama(quantization_config={"quant_method": "fp8"}))


def test_vllm_reports_a_mixtures_experts_unless_that_would_keep_it_from_starting(machine):
    def reports(arguments="", **config):
        found = installation.find(SERVERS["vllm"], None, arguments, None)
        return "--enable-return-routed-experts" in found.all_arguments(llama(**config))

    machine(RTX_4090, RTX_4090)
    assert reports(model_type="mixtral") and not reports()
    for arguments in ("-pp 2", "--no-enable-prefix-caching", "--quantization fp8"):
        assert not reports(arguments, model_type="mixtral")


def pci(vendor, place="0000:01:00.0", **more):
    files = {"vendor": vendor, "class": "0x030000"} | more
    return {f"sys/bus/pci/devices/{place}/{name}": text for name, text in files.items()}


NVIDIA, WSL = pci("0x10de"), {"usr/lib/wsl/lib/libcuda.so.1": ""}
OLD = "The NVIDIA driver on your system is too old (found version 11040). Please update"


@pytest.mark.parametrize(
    ("files", "facts", "words"),
    [
        (NVIDIA, ["CPU", ""], "NVIDIA GPU, but torch is a CPU build. Install torch's CUDA build"),
        (NVIDIA, ["CUDA", OLD], "later CUDA than the driver has. Update the driver,"),
        (WSL, ["CUDA", OLD], "Update the driver in Windows"),
        (NVIDIA, ["CUDA", "Found no NVIDIA driver. Please check"], r"driver\). Check the driver"),
        (NVIDIA | {"proc/self/status": "NoNewPrivs:\t1"}, ["CUDA", "unknown"], "Take NoNewPrivileges out"),
        (pci("0x1002", mem_info_vram_total=str(16 << 30)), ["CUDA", ""], "AMD GPU.*ROCm build"),
        (pci("0x8086"), ["CPU", ""], "Intel GPU.*XPU build"),
        (pci("0x1002", mem_info_vram_total=str(1 << 29)) | pci("0x8086", "0000:00:02.0"), ["CPU", ""], None),
        (pci("0x10de", **{"class": "0x040300"}), ["CPU", ""], None),
    ],
)
def test_a_machine_with_a_gpu_never_falls_back_on_its_cpu(machine, monkeypatch, files, facts, words):
    machine()
    monkeypatch.setattr(drivers, "torch_facts", lambda: facts)
    for name, text in files.items():
        (drivers.ROOT / name).parent.mkdir(parents=True, exist_ok=True)
        (drivers.ROOT / name).write_text(text)
    assert cards.engine_device(None if words is None else "cpu").type == "cpu"
    if words:
        with pytest.raises(EngineError, match=f"{words}.*--device cpu"):
            make_engine("transformers")
        with pytest.raises(EngineError, match="GPU, but vLLM's torch is a CPU build"):
            make_engine("vllm")


def test_apples_gpu_is_used(machine, monkeypatch):
    machine()
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert cards.engine_device(None).type == "mps"


def test_the_service_may_load_the_drivers_modules():
    assert "\nNoNewPrivileges" not in (ROOT / "configs" / "pulse-volunteer.service").read_text()
