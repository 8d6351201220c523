"""Stands in for `vllm serve`, to go wrong on demand. It checks no request, and only decodes greedily."""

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
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("command")
parser.add_argument("model")
for flag in ("host", "dtype", "quantization", "quirk", "max-model-len", "worker-extension-cls"):
    parser.add_argument(f"--{flag}")
for flag in ("port", "tensor-parallel-size"):
    parser.add_argument(f"--{flag}", type=int, default=1)
options, _ = parser.parse_known_args()
engine = standin.Engine(options.model, options)


class Worker(pkgutil.resolve_name(options.worker_extension_cls)):
    def __init__(self, model):
        self.vllm_config = SimpleNamespace(
            speculative_config=None, aux_output_config=SimpleNamespace(enable_return_routed_experts=False)
        )
        self.model, self.device, self.get_model = model, torch.device("cpu"), lambda: model
        self.model_runner = SimpleNamespace(on_target_weights_replaced=lambda: None)

    def reload_weights(self, weights):
        self.model.load_whole(weights)


workers, routes = [Worker(rank) for rank in engine.ranks], []


def route(path, method="POST"):
    def add(function):
        async def answer(request):
            try:
                reply = function(**await request.json() if method == "POST" else {})
            except Exception as error:  # noqa: BLE001
                return failure(repr(error), 500)
            return reply if isinstance(reply, Response) else JSONResponse(reply)

        routes.append(Route(path, answer, methods=[method]))

    return add


def failure(message, code):
    return JSONResponse({"error": {"message": message, "code": code}}, code)


route("/health", "GET")(Response)
route("/get_world_size", "GET")(lambda: {"world_size": len(workers)})
context = (
    engine.config["max_position_embeddings"] if options.max_model_len == "auto" else options.max_model_len
)
route("/v1/models", "GET")(lambda: {"data": [{"max_model_len": int(context)}]})


@route("/pause")
def pause():
    engine.is_paused = True
    return {"status": "paused"}


@route("/resume")
def resume():
    engine.is_paused = False
    return {"status": "resumed"}


@route("/update_weight_version")
def update_weight_version(new_version):
    engine.label = new_version
    return {"success": True}


@route("/reset_prefix_cache")
def reset_prefix_cache():
    if engine.fault("inside"):
        return {"success": False}
    if not engine.fault("keeps cache"):
        engine.cache.clear()
    return {"success": True}


@route("/collective_rpc")
def collective_rpc(method, args=()):
    called = workers
    if method == "pulse_reload":
        engine.note("dense")
    if method == "pulse_update":
        engine.note("sparse")
        assert engine.is_paused
        called = workers[: -1 if engine.fault("skips a rank") else None]
    return {"results": [getattr(worker, method)(*args) for worker in called]}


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
    if len(token_ids) + sampling_params["max_tokens"] > int(context):
        return failure("The request is longer than the context", 400)

    async def events():
        spans, draws = [], engine.draw(token_ids, cache_salt, sampling_params["max_tokens"])
        for count in range(1, sampling_params["max_tokens"] + 1):
            while engine.is_paused:
                await asyncio.sleep(0.01)
            logprobs = next(draws)
            spans.append({"version": engine.label, "start": count - 1, "end": count})
            if count == 3 and engine.fault("dies"):
                os._exit(1)
            if count == 3 and engine.fault("refuses"):
                yield 'data: {"error": {"message": "Internal server error", "code": 500}}\n\n'
                break
            if count == 3 and engine.fault("sets aside"):
                await asyncio.sleep(2)
            likeliest = logprobs.topk(max(sampling_params["logprobs"], 1)).indices.tolist()
            top = [{"token_id": token, "logprob": logprobs[token].item()} for token in likeliest]
            choice = {"finish_reason": None, "logprobs": {"content": [top[0] | {"top_logprobs": top}]}}
            choice["weight_versions"] = spans[-1:]
            yield f"data: {json.dumps({'choices': [choice]})}\n\n"
            await asyncio.sleep(0.02 if options.quirk == "slow" else 0)

    return StreamingResponse(events(), media_type="text/event-stream")


uvicorn.run(Starlette(routes=routes), host=options.host, port=options.port, access_log=False)
