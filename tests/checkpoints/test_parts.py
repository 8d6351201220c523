"""Each part of a model comes whole from one place, and only what a volunteer can serve is signed."""

import copy
import json
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from pulse_p2p.checkpoints import rotary
from pulse_p2p.checkpoints.model_files import describe, files_from
from pulse_p2p.checkpoints.tensors import TensorSource, recast, to_torch
from pulse_p2p.checkpoints.trained import open_trained
from pulse_p2p.checkpoints.vetting import Vetter
from pulse_p2p.engines.hf.loading import load, loaded_bytes
from pulse_p2p.errors import BadCheckpoint, IncompleteCheckpoint
from pulse_p2p.records.files import TOKENIZER_FILES
from pulse_p2p.rollouts.request import Chat
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.trainer.audit.layered import LayeredModel
from tests.support.families import family_model
from tests.support.models import logits, tiny_model, tiny_tokenizer

FP8 = {"quant_method": "fp8", "weight_block_size": [32, 16]}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
QUERY = "model.layers.0.self_attn.q_proj.weight"


def signed(folder, base=None, **options):
    """The tensors and files that a trainer with an API signs."""
    vetter = Vetter(**{"generates": True} | options)
    with open_trained(folder, base) as (source, own):
        source = recast(source, vetter.cast(source.layout.specs, own).of)
        files, tensors = vetter.approve(source.layout, own), {}
        for name, spec in source.layout.specs.items():
            blocks = [to_torch(source.read(block), spec.dtype) for block in spec.blocks()]
            tensors[name] = torch.cat(blocks).reshape(spec.shape)
    return tensors, files


def served(folder, base=None):
    tensors, files = signed(folder, base)
    info = SimpleNamespace(files=lambda: files, served=TensorSource(tensors).layout, version=1)
    model = load(info, tensors.__getitem__, torch.device("cpu")).model
    assert loaded_bytes(info) >= sum(tensor.nbytes for tensor in model.parameters())  # as a card is judged
    audited = LayeredModel(info, lambda _, name: tensors[name])
    (found,) = audited.run([lambda: logits(audited.at(1))], torch.device("cpu"), model.dtype)
    assert torch.equal(found, logits(model))
    return model


def saved(folder, model, tensors=None, **settings):
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    if tensors:
        save_file(
            tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"}
        )
    return folder


def adapted(base, folder, **settings):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **settings)
    (model := peft.get_peft_model(base, config).eval()).save_pretrained(folder, save_embedding_layers=False)
    return model


def in_fp8(tensors):
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        tensors[f"{name}_scale_inv"] = torch.rand(rows // 32, columns // 16) + 0.5
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    return tensors


def in_nf4(folder, is_nested=False):
    """A folder as bitsandbytes writes it, and the model that it stands for."""
    model, table = tiny_model(), torch.linspace(-1, 1, 16)
    codes, scales = torch.randint(16, (64 * 64,), dtype=torch.uint8), torch.rand(64)
    state, more = {"blocksize": 64, "shape": [64, 64]}, {"absmax": scales, "quant_map": table}
    if is_nested:
        state |= {"nested_blocksize": 256, "nested_offset": 0.25}
        more |= {"absmax": torch.arange(64, dtype=torch.uint8), "nested_absmax": torch.tensor([0.5])}
        more["nested_quant_map"] = torch.rand(256)
        scales = more["nested_quant_map"][:64] * 0.5 + 0.25
    model.get_parameter(QUERY).data = table[codes.long()].view(64, 64) * scales[:, None]
    more["quant_state.bitsandbytes__nf4"] = torch.tensor([*json.dumps(state).encode()], dtype=torch.uint8)
    packed = {f"{QUERY}.{name}": each for name, each in more.items()}
    packed[QUERY] = (16 * codes[::2] + codes[1::2])[:, None]
    saved(folder, model, lambda tensors: tensors | packed, quantization_config=NF4)
    return model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Has lab/tiny at two revisions, whose weights and templates differ."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (repository := tmp_path / "hub/models--lab--tiny").joinpath("refs").mkdir(parents=True)
    for seed, branch in enumerate(["main", "sft"]):
        (repository / "refs" / branch).write_text(commit := str(seed) * 40)
        (tokenizer := tiny_tokenizer()).chat_template = branch
        tokenizer.save_pretrained(saved(repository / "snapshots" / commit, tiny_model(seed=seed)))
    return repository


def from_hub(seed):
    model = tiny_model(seed=seed)
    model.name_or_path = model.config.name_or_path = "lab/tiny"
    return model


@pytest.mark.parametrize("base", [None, "lab/tiny"])
def test_an_adapters_base_is_the_revision_that_it_names(hub, tmp_path, base):
    model = adapted(from_hub(1), tmp_path / "step", revision="sft")
    torch.testing.assert_close(logits(served(tmp_path / "step", base)), logits(model))
    assert signed(tmp_path / "step", base)[1]["chat_template.jinja"] == b"sft"
    assert describe(model, []).all_files()["chat_template.jinja"] == b"sft"
    (hub / "refs/sft").unlink()
    with pytest.raises(BadCheckpoint, match=r"revision sft.*--base"):
        signed(tmp_path / "step", base)


def test_a_modules_revision_is_never_guessed(hub):
    described = describe(from_hub(1), [])
    with pytest.raises(BadCheckpoint, match=r"revisions of lab/tiny.*files=tokenizer"):
        Vetter(generates=True).own_files(described)
    for vetter in (Vetter(), Vetter(given=files_from(tiny_tokenizer()), generates=True)):
        assert TOKENIZER_FILES.isdisjoint(vetter.own_files(described))
    (hub / "snapshots" / ("0" * 40) / "model.safetensors").unlink()
    assert described.all_files()["chat_template.jinja"] == b"sft"


@pytest.mark.parametrize("place", ["adapter", "given"])
def test_a_tokenizer_is_taken_whole_from_one_place(tmp_path, place):
    base, step, own = saved(tmp_path / "base", tiny_model()), tmp_path / "step", tmp_path / "own"
    tiny_tokenizer().save_pretrained(base)
    (base / "special_tokens_map.json").write_text('{"eos_token": "<end>"}')
    adapted(tiny_model(), step)
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token, tokenizer.chat_template = "a", None
    tokenizer.save_pretrained(own := step if place == "adapter" else own)

    def files():
        return signed(step, str(base), given=files_from(own) if place == "given" else {})[1]

    assert TOKENIZER_FILES & files().keys() == {"tokenizer.json", "tokenizer_config.json"}
    assert tokenizer.eos_token_id in Language(files()).end_tokens
    (own / "tokenizer.json").unlink()
    with pytest.raises(IncompleteCheckpoint, match="no vocabulary"):
        files()


def test_part_of_a_tokenizer_displaces_no_whole_one_even_if_nobody_is_to_generate(tmp_path):
    tiny_tokenizer().save_pretrained(saved(tmp_path, tiny_model()))
    with pytest.raises(IncompleteCheckpoint, match="no vocabulary"):
        signed(tmp_path, given={"chat_template.jinja": b"mine"}, generates=False)


def test_named_chat_templates_travel(tmp_path):
    tokenizer, chat = tiny_tokenizer(), [{"role": "user", "content": "hi"}]
    plain = tokenizer.chat_template
    tokenizer.chat_template = {"default": plain, "tool_use": "{{ tools | tojson }}" + plain}
    tokenizer.save_pretrained(saved(tmp_path, tiny_model()))
    for files in (signed(tmp_path)[1], files_from(tokenizer) | files_from(tiny_model().config)):
        for tools in (None, [{"name": "add"}]):
            wanted = tokenizer.apply_chat_template(chat, tools, tokenize=False)
            assert Language(files).chats.render(Chat(chat, tools)) == wanted


def test_fp8_is_served_as_transformers_serves_it_and_its_scales_are_not_cast(tmp_path):
    saved(tmp_path, tiny_model(), in_fp8, quantization_config=FP8)
    wanted = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    torch.testing.assert_close(logits(served(tmp_path)), logits(wanted))
    cast, scales = signed(tmp_path, dtype="BF16")[0], f"{QUERY}_scale_inv"
    assert torch.equal(cast[scales], load_file(tmp_path / "model.safetensors")[scales])
    assert cast["model.norm.weight"].dtype == torch.bfloat16


def test_mxfp4_is_served_as_transformers_unpacks_it(tmp_path):
    model, name = family_model("gpt_oss"), "model.layers.0.mlp.experts.gate_up_proj"
    experts, inputs, outputs = model.get_parameter(name).shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 126, blocks.shape[:-1], dtype=torch.uint8)

    def pack(tensors):
        del tensors[name]
        return tensors | {f"{name}_blocks": blocks, f"{name}_scales": scales}

    saved(tmp_path, model, pack, quantization_config={"quant_method": "mxfp4"})
    assert torch.equal(
        served(tmp_path).get_parameter(name), convert_moe_packed_tensors(blocks, scales).float()
    )


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_qlora_adapter_is_served_on_its_quantised_base(tmp_path, is_nested):
    model = adapted(in_nf4(tmp_path / "nf4", is_nested), tmp_path / "step")
    torch.testing.assert_close(logits(served(tmp_path / "step", str(tmp_path / "nf4"))), logits(model))


@pytest.mark.parametrize("sign", ["step/config.json", "config.json", "card", "named"])
def test_a_qlora_adapter_is_refused_on_any_other_base(tmp_path, sign):
    model, step = in_nf4(tmp_path / "nf4"), tmp_path / "step"
    model.name_or_path = str(tmp_path / "nf4") if sign == "named" else ""
    adapted(model, step)
    if sign == "card":
        (step / "README.md").write_text(
            "- load_in_8bit: False\n- load_in_4bit: True\n- bnb_4bit_quant_type: nf4"
        )
    elif sign != "named":
        shutil.copy(tmp_path / "nf4/config.json", tmp_path / sign)
    with pytest.raises(BadCheckpoint, match=r"quantised as nf4.*--base"):
        signed(step, str(saved(tmp_path / "floats", tiny_model())))
    assert signed(step, str(tmp_path / "nf4"))[0][QUERY].dtype == torch.uint8


@pytest.mark.parametrize("is_quantised", [True, False])
@pytest.mark.parametrize("sign", ["arguments", "card", "tensorboard"])
def test_qlora_is_known_by_what_its_trainer_leaves(tmp_path, sign, is_quantised):
    model, step = in_nf4(tmp_path / "nf4"), tmp_path / "run/checkpoint-5"
    adapted(model, step)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=is_quantised, bnb_4bit_quant_type="nf4")
    if sign == "arguments":
        torch.save({"model_init_kwargs": {"quantization_config": settings}}, step / "training_args.bin")
    elif sign == "card":  # Axolotl's, with its config
        (step.parent / "README.md").write_text(
            f"load_in_8bit: false\nload_in_4bit: {json.dumps(is_quantised)}"
        )
    else:
        (logs := step.parent / "runs/Jan01").mkdir(parents=True)
        (logs / "events.out.tfevents.1.host").write_bytes(b"\x18\0" + settings.to_json_string(False).encode())
    floats = str(saved(tmp_path / "floats", tiny_model()))
    if is_quantised:
        with pytest.raises(BadCheckpoint, match=r"quantised as nf4.*--base"):
            signed(step, floats)
    assert signed(step, str(tmp_path / "nf4") if is_quantised else floats)


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt_oss"])
@pytest.mark.parametrize("casts", [[torch.bfloat16], [torch.float16], [torch.bfloat16, torch.float32], []])
def test_rotary_buffers_that_a_cast_has_rounded_are_put_back(family, casts):
    wanted = dict(copy.deepcopy(model := family_model(family)).named_buffers())
    for dtype in casts:
        model.to(dtype)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert bool(rotary.mend(model, may_change=False)) == bool(casts)
    assert rotary.mend(torch.nn.DataParallel(model)) is None
    found = {name: buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
    assert found and all(torch.equal(buffer, wanted[name]) for name, buffer in found.items())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def without(word):
    return lambda tensors: {name: each for name, each in tensors.items() if word not in name}


@pytest.mark.parametrize(
    ("settings", "change", "words"),
    [
        ({"quantization_config": {"quant_method": "homemade"}}, in_fp8, "quantised with homemade"),
        ({"quantization_config": FP8}, None, "quantised as fp8, and they are not"),
        ({"quantization_config": FP8 | {"weight_block_size": [8, 8]}}, in_fp8, "as the config says"),
        ({"quantization_config": FP8}, lambda t: without("scale")(in_fp8(t)), "lacks the scales"),
        ({"quantization_config": FP8}, lambda t: without("layers.1.")(in_fp8(t)), r"lack model\.layers\.1"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling_my.LlamaForCausalLM"}}, None, "code of its own"),
        ({"auto_map": {"AutoConfig": "my.Config"}}, without("layers.1."), r"lack model\.layers\.1"),
        ({"num_attention_heads": "four"}, None, "cannot read the config"),
    ],
)
def test_what_cannot_be_served_is_signed_only_if_nobody_is_to_generate(tmp_path, settings, change, words):
    with pytest.raises(BadCheckpoint, match=words):
        signed(saved(tmp_path, tiny_model(), change, **settings))
    with open_trained(tmp_path) as (source, own):
        vetter = Vetter()
        assert vetter.approve(source.layout, own) == own
    with pytest.raises(BadCheckpoint, match=words):
        vetter.check_servable()


def test_a_config_may_name_code_that_transformers_has_taken_in(tmp_path):
    model = tiny_model()
    saved(tmp_path, model, auto_map={"AutoModelForCausalLM": "lab/tiny--modeling_llama.LlamaForCausalLM"})
    torch.testing.assert_close(logits(served(tmp_path)), logits(model))
