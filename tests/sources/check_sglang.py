import ast
import base64
import importlib.util
import io
import json
import pickle
import sys
from pathlib import Path

import pytest

from pulse_p2p.engines.servers.sglang import Sglang
from pulse_p2p.engines.servers.worker import in_sglang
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

SERVER, STRUCTS = "sglang/srt/entrypoints/http_server.py", "sglang/srt/managers/io_struct.py"
UPDATER = "sglang/srt/model_executor/model_runner_components/weight_updater.py"
MANAGER, SAMPLER = "sglang/srt/managers/tokenizer_manager.py", "sglang/srt/layers/sampler.py"


@pytest.fixture
def sent(tmp_path):
    return recorded(Sglang, tmp_path)


def settings():
    paths = [path.relative_to(ROOT) for path in (ROOT / "sglang/srt/arg_groups/fields").glob("*.py")]
    classes = (n for path in paths for n in tree(path).body if isinstance(n, ast.ClassDef))
    return {name: annotation for each in classes for name, (annotation, _) in fields(each).items()}


def test_flags_and_variables(sent):
    assert "__main__" in strings(tree(sent.command[1].replace(".", "/") + ".py"))
    known = {"--" + name.replace("_", "-") for name in settings()} | strings(settings()["model_path"])
    known |= strings(find("sglang/srt/server_args.py", "prepare_server_args"))  # --config
    keys = json.loads(Path(sent.command[sent.command.index("--config") + 1]).read_text())
    used = {word for word in sent.command if word.startswith("--")} | {f"--{key}" for key in keys}
    assert used | Sglang.reserved <= known
    assert "*" in strings(settings()["custom_weight_loader"])
    assert Sglang.environment.keys() <= strings(tree(SAMPLER)) | words(
        tree("sglang/srt/environ.py")
    ) | strings(tree("sglang/srt/utils/network.py"))


def test_routes(sent):
    known = routes(SERVER)
    for method, route, body, query in sent.calls:
        parameters = fields(known[method, route])
        struct = parameters.pop("obj", None)
        assert_fits(query, parameters)
        names = [word for word in words(struct[0]) if str(word).endswith("Input")] if struct else []
        assert_fits(body, fields(find(STRUCTS, *names)) if names else {})
        assert "action" not in body or body["action"] in strings(
            find("sglang/srt/model_executor/weight_checker.py", "handle")
        )


def test_the_loaders_and_their_payload(sent):
    assert "custom_loader(self.get_model(), named_tensors)" in ast.unparse(
        find(UPDATER, "update_weights_from_tensor")
    )
    assert find(SAMPLER, "SGLANG_RETURN_ORIGINAL_LOGPROB") in tree(SAMPLER).body
    assert "SGLANG_RETURN_ORIGINAL_LOGPROB" in words(find(SAMPLER, "Sampler"))
    (path,) = (
        p for p in (ROOT / "sglang/srt/utils").glob("*.py") if "\nclass SafeUnpickler" in p.read_text()
    )
    exec(ast.unparse(find(path.relative_to(ROOT), "SafeUnpickler")), real := {"pickle": pickle})
    for body in (body for _, _, body, _ in sent.calls if "load_format" in body):
        assert body["load_format"] in sent.command and hasattr(
            in_sglang, body["load_format"].rpartition(".")[2]
        )
        assert (
            real["SafeUnpickler"](io.BytesIO(base64.b64decode(body["serialized_named_tensors"][0]))).load()
            == []
        )


def test_a_rollout_passes_the_real_schema(sent, monkeypatch):
    assert ("POST", Sglang.generate_route) in routes(SERVER)
    assert_fits(sent.rollout, fields(find(STRUCTS, "GenerateReqInput")))
    sampling = find("sglang/srt/sampling/sampling_params.py", "SamplingParams")
    assert_fits(sent.rollout["sampling_params"], fields(sampling))
    spec = importlib.util.spec_from_file_location("api_types", ROOT / "sglang/api/v1/api_types.py")
    monkeypatch.setitem(sys.modules, "api_types", schema := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(schema)
    schema.GenerateRequest.from_json_value(sent.rollout)
    with pytest.raises(schema.JsonContractError):
        schema.GenerateRequest.from_json_value(sent.rollout | {"top_logprobs_num": "many"})


def test_replies():
    places = {
        "meta_info": strings(tree(MANAGER)),
        "output_token_logprobs": strings(find(MANAGER, "_INCREMENTAL_STREAMING_META_INFO_KEYS")),
        "output_top_logprobs": strings(find(MANAGER, "_INCREMENTAL_STREAMING_META_INFO_KEYS")),
        "finish_reason": strings(tree(MANAGER)),
        "type": (length := strings(find("sglang/srt/managers/req_types.py", "FINISH_LENGTH"))),
        "tp_size": settings(),
        "pp_size": settings(),
        "dp_size": settings(),
        "speculative_algorithm": settings(),
        "max_req_input_len": strings(find("sglang/srt/managers/scheduler.py", "get_init_info")),
        "ranks": strings(find(SERVER, "check_weights")),
        "checksums": fields(find(STRUCTS, "ChecksumInfo")),
    }
    assert keys_read(Sglang) == places.keys() and "length" in length
    assert [key for key, place in places.items() if key not in place] == []
    assert "max_req_input_len = max_req_len - 1 - 5 - " in ast.unparse(
        find("sglang/srt/managers/utils.py", "get_request_length_limits")
    )
    assert "(logprob, token_id, None)" in ast.unparse(find(MANAGER, "detokenize_logprob_tokens"))
