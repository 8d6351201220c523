"""`pulse diff` and `pulse apply`, as processes."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import pulse_p2p
from pulse_p2p.checkpoints.tensors import TORCH_DTYPES
from tests.support.models import cold_load, logits, tiny_model, tiny_tokenizer, train
from tests.support.nodes import pulse
from tests.support.weights import Run, assert_same, noise

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("made"), tiny_model().bfloat16()
    for name in ("old", "new"):
        model.save_pretrained(folder / name, max_shard_size="60kB")
        tiny_tokenizer().save_pretrained(folder / name)
        train(model, 0)
        model.config.note = "changed"
    assert pulse("diff", "old", "new", "-o", "patch", cwd=folder).returncode == 0
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_sharded_folders_are_rebuilt_with_their_config_and_tokenizer(made, tmp_path):
    summary = json.loads(pulse("diff", made / "old", made / "new", "--json").stdout)
    assert summary["patch_bytes"] == (made / "patch").stat().st_size < summary["full_bytes"] / 10
    assert pulse("apply", made / "old", made / "patch", "-o", tmp_path / "a" / "b").returncode == 0
    rebuilt, old, new = (cold_load(folder) for folder in (tmp_path / "a" / "b", made / "old", made / "new"))
    assert_same(rebuilt.state_dict(), new.state_dict())
    assert summary["changed"] == sum(
        int((a != b).sum()) for a, b in zip(old.parameters(), new.parameters(), strict=True)
    )
    for name in ("config.json", "tokenizer.json"):
        assert (tmp_path / "a" / "b" / name).read_bytes() == (made / "new" / name).read_bytes()
    pulse_p2p.apply(old, (made / "patch").read_bytes())
    assert torch.equal(logits(old), logits(new))


def test_mixed_dtypes_a_listed_head_and_a_changed_layout(tmp_path):
    old, new = ({code: noise(dtype, (9, 5), seed) for code, dtype in TORCH_DTYPES.items()} for seed in (0, 1))
    embedding, kept = noise(torch.bfloat16, (500, 64)), noise(torch.float32, (100_000,))
    old |= {"kept": kept, "removed": torch.ones(3), "reshaped": torch.ones(6), "scalar": torch.tensor(1)}
    new |= {"kept": kept, "reshaped": torch.ones(2, 3), "scalar": torch.tensor(2), "empty": torch.ones(0, 2)}
    new |= {"model.embed_tokens.weight": embedding, "lm_head.weight": embedding.clone()}
    save_file(old, tmp_path / "old.safetensors")
    save_file(new, tmp_path / "new.safetensors")
    (tmp_path / "out").mkdir()
    assert "Changed:" in pulse("diff", "old.safetensors", "new.safetensors", "-o", "p", cwd=tmp_path).stdout
    assert pulse("apply", "old.safetensors", "p", "-o", "out", cwd=tmp_path).returncode == 0
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), new)
    assert (tmp_path / "p").stat().st_size < 1.1 * embedding.nbytes


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("apply new patch -o out", "made from other weights"),
        ("apply old cut -o out", "cut short or altered"),
        ("apply old altered -o out", "cut short or altered"),
        ("apply old old/config.json -o out", "not a pulse patch"),
        ("apply old absent -o out", "absent: No such file"),
        ("apply old patch -o new", "not an empty folder"),
        ("apply holed patch -o out", "lacks the shard model-00002"),
        ("diff old holed -o patch", "lacks the shard model-00002"),
        ("diff old pickled -o out", "is a pickle"),
        ("diff old pickled/pytorch_model.bin", "is a pickle"),
        ("diff old disguised.safetensors", "is a pickle"),
        ("diff old short.safetensors", "cut short"),
        ("diff old old/config.json", "not a safetensors file"),
        ("diff old absent", "does not exist"),
        ("diff old new -o short.safetensors", "is not a patch"),
        ("publish holed --home out --listen 127.0.0.1:0", "lacks the shard model-00002"),
        ("publish pickled --home out --listen 127.0.0.1:0", "is a pickle"),
        ("publish old --dtype int4 --home out --listen 127.0.0.1:0", "--dtype must be"),
        ("join pulse1-abcdefgh --home out --listen 127.0.0.1:0", "incomplete or mistyped"),
        ("serve nonsense --home out --listen 127.0.0.1:0", "not an invite"),
        ("publish absent --home out --listen 127.0.0.1:0", "create it first"),
        ("apply old patch -o out.safetensors", "would be a folder"),
        ("apply old patch -o patch/out", "cannot be written"),
        ("invite --home out", "holds no swarm"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(made, tmp_path, command, words):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    patch = (made / "patch").read_bytes()
    (tmp_path / "cut").write_bytes(patch[:-40])
    (tmp_path / "altered").write_bytes(patch[:900] + bytes([patch[900] ^ 1]) + patch[901:])
    shutil.copytree(made / "old", tmp_path / "holed")
    shard = next((tmp_path / "holed").glob("model-00002-*"))
    (tmp_path / "short.safetensors").write_bytes(shard.read_bytes()[:-1])
    shard.unlink()
    (tmp_path / "pickled").mkdir()
    for name in ("pickled/pytorch_model.bin", "disguised.safetensors"):
        torch.save({"w": torch.ones(1)}, tmp_path / name)

    before, result = contents(tmp_path), pulse(*command.split(), cwd=tmp_path)
    assert result.returncode == 1
    assert words in result.stderr
    assert len([line for line in result.stderr.splitlines() if not line.startswith("Compiling")]) == 1
    assert contents(tmp_path) == before


def test_a_dtype_gives_the_patch_that_publishing_would(tmp_path):
    run = Run(dtype=torch.float32)
    for name in ("old", "new"):
        save_file(weights := run.step(), tmp_path / f"{name}.safetensors")
    files = tmp_path / "old.safetensors", tmp_path / "new.safetensors"
    summary = json.loads(pulse("diff", *files, "--dtype", "bf16", "-o", tmp_path / "patch", "--json").stdout)
    assert summary["full_bytes"] == 2 * summary["elements"] > 20 * summary["patch_bytes"]
    assert pulse("apply", files[0], tmp_path / "patch", "-o", tmp_path / "out").returncode == 0
    assert_same(
        load_file(tmp_path / "out" / "model.safetensors"), {n: t.bfloat16() for n, t in weights.items()}
    )
