import ast
import importlib
import json
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from pulse_p2p.engines.servers.vllm import Vllm
from pulse_p2p.engines.servers.workspace import Workspace
from tests.sources.source import (
    ROOT,
    assert_fits,
    fields,
    find,
    keys_read,
    recorded,
    routes,
    strings,
    tree,
    words,
)
from tests.support.engines import Rig, model, step

RL, TOKENS = "vllm/entrypoints/rl/online/api_router.py", "vllm/entrypoints/scale_out/token_in_token_out/"
WORKER, FRONTEND = "vllm/v1/worker/gpu_worker.py", "vllm/entrypoints/common/cli_args.py"
OTHERS = [
    f"vllm/entrypoints/serve/{n}.py"
    for n in ("dev/cache/api_router", "dev/rpc/api_router", "instrumentator/health")
]


@pytest.fixture
def sent(tmp_path):
    return recorded(Vllm, tmp_path)


def test_flags_and_variables(sent):
    assert "__main__" in strings(tree(sent.command[1].replace(".", "/") + ".py"))
    assert sent.command[2] in strings(find("vllm/entrypoints/cli/serve.py", "ServeSubcommand", "name"))
    frontend = fields(find(FRONTEND, "FrontendArgs")) | fields(find(FRONTEND, "BaseFrontendArgs"))
    known = strings(tree("vllm/engine/arg_utils.py")) | {"--" + name.replace("_", "-") for name in frontend}
    assert {word for word in sent.command if word.startswith("--")} | Vllm.reserved <= known
    assert Vllm.environment.keys() <= strings(find("vllm/envs.py", "environment_variables"))

    value = dict(zip(sent.command, sent.command[1:], strict=False))
    config = find("vllm/config/weight_transfer.py", "WeightTransferConfig")
    assert json.loads(value["--weight-transfer-config"]).keys() <= fields(config).keys()
    assert "str" in words(fields(config)["backend"][0])
    assert value["--logprobs-mode"] in strings(find("vllm/config/model.py", "LogprobsMode"))
    assert value["--generation-config"] in strings(find("vllm/config/model.py", "get_diff_sampling_param"))


def test_routes(sent):
    known = routes(RL, *OTHERS)
    for method, route, body, query in sent.calls:
        handler = known[method, route]
        if route == "/collective_rpc":
            assert body.keys() <= strings(handler)
        else:
            assert_fits(body | query, fields(handler))
        if "mode" in query:
            assert query["mode"] in strings(find("vllm/v1/engine/__init__.py", "PauseMode"))
    assert "success" in strings(known["POST", "/reset_prefix_cache"])


def test_what_is_called_in_the_workers(sent):
    (reload, *switches) = (body for _, route, body, _ in sent.calls if route == "/collective_rpc")
    assert_fits({}, fields(find(WORKER, "Worker", reload["method"])))
    assert {body["args"][0] for body in switches} <= strings(find("vllm/config/model.py", "LogprobsMode"))
    assert "self.sampler = " in ast.unparse(tree("vllm/v1/worker/gpu/model_runner.py"))
    assert "self.logprobs_mode" in ast.unparse(
        find("vllm/v1/worker/gpu/sample/sampler.py", "Sampler", "__call__")
    )


def test_a_rollout(sent):
    assert ("POST", Vllm.generate_route) in routes(TOKENS + "api_router.py")
    assert_fits(sent.rollout, fields(find(TOKENS + "protocol.py", "GenerateRequest")))
    assert_fits(sent.rollout["sampling_params"], fields(find("vllm/sampling_params.py", "SamplingParams")))


def test_replies():
    classes = {
        "choices": "GenerateTokensStreamResponse",
        "logprobs": "GenerateTokensStreamChoice",
        "finish_reason": "GenerateStreamChoiceBase",
        "content": "GenerateLogProbs",
        "top_logprobs": "GenerateLogProbsContent",
        "token_id": "GenerateLogProb",
        "logprob": "GenerateLogProb",
    }
    handlers = {"world_size": "get_world_size", "checksums": "weight_checker"}
    assert keys_read(Vllm) == classes.keys() | handlers.keys()
    assert all(key in fields(find(TOKENS + "protocol.py", name)) for key, name in classes.items())
    assert all(key in strings(find(RL, name)) for key, name in handlers.items())
    assert "-9999.0" in ast.unparse(find(TOKENS + "serving.py", "_clamp_logprob"))
    assert "sha256" in words(
        find("vllm/model_executor/model_loader/weight_checksum.py", "compute_tensor_digests")
    )


def test_the_plug_in_runs_on_the_real_base_class_and_factory(tmp_path, monkeypatch):
    def real(name):
        sys.modules[name] = SimpleNamespace(**runpy.run_path(f"{ROOT}/{name.replace('.', '/')}.py"))
        return sys.modules[name]

    package, loader = (
        "vllm.distributed.weight_transfer",
        "vllm.model_executor.model_loader.checkpoint_weight_patch",
    )
    monkeypatch.syspath_prepend((workspace := Workspace(tmp_path / "engine")).path)
    monkeypatch.setattr("torch.accelerator.synchronize", lambda: None)
    fakes = {
        name: mock.Mock() for name in ("vllm.config.parallel", "vllm.config.weight_transfer", "vllm.logger")
    }
    with mock.patch.dict(sys.modules, fakes):
        both = vars(real(f"{package}.base")) | vars(real(f"{package}.factory"))
        exported = strings(find("vllm/distributed/weight_transfer/__init__.py", "__all__"))
        sys.modules[package] = SimpleNamespace(**{name: both[name] for name in exported & both.keys()})
        real(loader)
        plug_in = importlib.import_module("pulse_worker.in_vllm")
        backend = both["WeightTransferEngineFactory"].create_engine(
            mock.Mock(backend="pulse"), mock.Mock(), "cpu", None
        )
        backend.start_weight_update(), backend.update_weights({}), backend.finish_weight_update()
    # It has looked for its job.
    assert "FileNotFoundError" in next((workspace.path / "reports").iterdir()).read_text()
    assert words(find(WORKER, "Worker")).isdisjoint(n for n in vars(plug_in.Extension) if n[0] != "_")


def test_the_real_patch_loader_gives_a_fused_and_sharded_model_the_bits_of_a_cold_load(nodes, monkeypatch):
    monkeypatch.setenv("VLLM_SOURCE", str(ROOT / "vllm"))
    rig = Rig(nodes, "vllm", "--quirk pairs").publish(model(tied=False))
    assert str(ROOT) in (rig.folder / "log").read_text()
    rig.notes()
    for seed in range(3):
        step(rig.trainer, seed).model.norm.weight.data[0] = 0.0 * (-1) ** seed
        rig.publish(rig.trainer).assert_right()
    assert rig.notes() == ["sparse"] * 3
    rig.assert_as_a_cold_start()
