"""Stands in for `vllm serve` 0.35."""

import argparse
import asyncio
import hashlib
import json
import os
import pkgutil
from types import SimpleNamespace

import standin
import torch
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from vllm.distributed.weight_transfer import WeightTransferEngineFactory

parser = argparse.ArgumentParser(allow_abbrev=False)
standin.add_arguments(parser)
parser.add_argument("command", choices=["serve"])
parser.add_argument("model")
for flag in ("disable-uvicorn-access-log", "enable-scale-out", "language-model-only"):
    parser.add_argument(f"--{flag}", action="store_true")
for flag in (
    "generation-config",
    "logprobs-mode",
    "middleware",
    "worker-extension-cls",
    "weight-transfer-config",
):
    parser.add_argument(f"--{flag}")
options = parser.parse_args()
engine = standin.Engine(options.model, options, is_strict=True)


class Worker(pkgutil.resolve_name(options.worker_extension_cls)):
    def __init__(self, model):
        self.model_runner = SimpleNamespace(sampler=SimpleNamespace(logprobs_mode=options.logprobs_mode))
        kind = WeightTransferEngineFactory.registry[json.loads(options.weight_transfer_config)["backend"]]
        self.model, self.backend, self.is_updating = model, kind(torch.device("cpu"), model), False

    def reload_weights(self):
        self.model.load_from_disk(options.model)


workers, routes = [Worker(rank) for rank in engine.ranks], []


def route(path, method="POST"):
    def add(function):
        async def answer(request):
            try:
                reply = function(**await request.json() if method == "POST" else {})
            except Exception as error:  # noqa: BLE001
                return failure(repr(error), 500)
            return reply if isinstance(reply, Response) else JSONResponse(reply)

        if path in ("/health", "/inference/v1/generate") or os.environ.get("VLLM_SERVER_DEV_MODE") == "1":
            routes.append(Route(path, answer, methods=[method]))

    return add


def failure(message, code):
    return JSONResponse({"error": {"message": message, "code": code}}, code)


route("/health", "GET")(Response)
route("/get_world_size", "GET")(lambda: {"world_size": len(workers)})


@route("/pause")
def pause():
    engine.is_paused = True
    return {"status": "paused"}


@route("/resume")
def resume():
    engine.is_paused = False
    return {"status": "resumed"}


@route("/reset_prefix_cache")
def reset_prefix_cache():
    if engine.fault("inside"):
        return {"success": False}
    if not engine.fault("keeps cache"):
        engine.cache.clear()
    return {"success": True}


@route("/start_weight_update")
def start_weight_update():
    for worker in workers:
        assert not worker.is_updating, "a weight update is already active"
        worker.is_updating = True
        worker.backend.start_weight_update()
    return {"message": "Weight update started"}


@route("/update_weights")
def update_weights(update_info):
    engine.note("sparse")
    for worker in workers[: -1 if engine.fault("skips a rank") else None]:
        assert worker.is_updating and engine.is_paused
        worker.backend.update_weights(update_info)
    return {"message": "Weights updated"}


@route("/finish_weight_update")
def finish_weight_update():
    for worker in workers:
        worker.backend.finish_weight_update()
        worker.is_updating = False
    return {"message": "Weight update finished"}


@route("/collective_rpc")
def collective_rpc(method, args=()):
    if method == "reload_weights":
        engine.note("dense")
    return {"results": [getattr(worker, method)(*args) for worker in workers]}


@route("/weight_checker")
def weight_checker(action):
    found = {
        f"dp0:pp0:pcp0:tp{rank.rank}:{name}": hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()
        for rank in engine.ranks
        for name, tensor in rank.tensors.items()
    }
    return {"checksums": found}


@route("/inference/v1/generate")
def generate(token_ids, sampling_params, stream, cache_salt):
    own = SimpleNamespace(**sampling_params)
    if engine.is_paused:
        return failure("The engine is paused", 503)
    if own.temperature > 2:
        return failure("temperature must be in [0, 2]", 400)
    if len(token_ids) >= (context := options.context_length or engine.config["max_position_embeddings"]):
        return failure("The prompt is longer than the maximum model length", 400)
    own.max_tokens = min(own.max_tokens, context - len(token_ids))
    ends = {*own.stop_token_ids, *([] if own.ignore_eos else [engine.config["eos_token_id"]])}

    async def events():
        content = []
        drawn = engine.draw(
            token_ids, cache_salt, own.max_tokens, own.temperature, own.top_k, own.top_p, own.seed
        )
        for count, (token, logits, left) in enumerate(drawn, 1):
            if count == 3 and engine.fault("dies"):
                os._exit(1)
            if count == 3 and engine.fault("refuses"):
                yield 'data: {"error": {"message": "Internal server error", "code": 500}}\n\n'
                break
            is_raw = workers[0].model_runner.sampler.logprobs_mode == "raw_logprobs"
            logprobs = (logits if is_raw else left).log_softmax(-1).nan_to_num(-9999, neginf=-9999)
            listed = dict.fromkeys([token, *logprobs.topk(own.logprobs).indices.tolist()])
            top = [{"token_id": other, "logprob": logprobs[other].item()} for other in listed]
            content.append(top[0] | {"top_logprobs": top})
            reason = "stop" if token in ends else "length" if count == own.max_tokens else None
            if reason or count == 1 or len(content) == own.stream_interval:
                choice = {"index": 0, "finish_reason": reason, "logprobs": {"content": content}}
                yield f"data: {json.dumps({'choices': [choice]})}\n\n"
                content = []
                await asyncio.sleep(0)
            if reason:
                break
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


app = Starlette(routes=routes, middleware=[Middleware(pkgutil.resolve_name(options.middleware))])
uvicorn.run(app, host=options.host, port=options.port, access_log=False)
