"""Stands in for SGLang 1.0's server."""

import argparse
import asyncio
import base64
import hashlib
import json
import os
import pickle
import pkgutil
from pathlib import Path
from types import SimpleNamespace

import standin
import torch
import uvicorn
import yaml
from sglang.srt.layers import sampler
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

parser = argparse.ArgumentParser(allow_abbrev=False)
standin.add_arguments(parser)
for flag in ("model-path", "config", "log-level-http", "device", "speculative-algorithm"):
    parser.add_argument(f"--{flag}")
parser.add_argument("--incremental-streaming-output", action="store_true", required=True)
parser.add_argument("--disable-multimodal", action="store_true")
parser.add_argument("--dp-size", type=int, default=1)
parser.add_argument("--custom-weight-loader", nargs="*")
options = parser.parse_args()
keys = yaml.safe_load(Path(options.config).read_text())
engine = standin.Engine(options.model_path, options, is_strict=False)
context, session, routes = options.context_length or engine.config["max_position_embeddings"], [], []


def route(path, method="POST", key="admin-api-key"):
    def add(function):
        async def answer(request):
            if key and request.headers.get("authorization") != f"Bearer {keys[key]}":
                return JSONResponse({"error": "Unauthorized"}, 401)
            reply = function(**await request.json() if method == "POST" else {})
            return reply if isinstance(reply, Response) else JSONResponse(reply)

        routes.append(Route(path, answer, methods=[method]))

    return add


def outcome(error=None, **more):
    return JSONResponse({"success": not error, "message": error or "Success", **more}, 400 if error else 200)


route("/health", "GET", None)(Response)
route("/server_info", "GET", "api-key")(
    lambda: (
        {"tp_size": len(engine.ranks), "pp_size": 1, "max_req_input_len": context - 6}
        | {key: vars(options)[key] for key in ("dp_size", "speculative_algorithm")}
    )
)


@route("/pause_generation")
def pause_generation(mode):
    engine.is_paused = True
    return {"status": "ok"}


@route("/continue_generation")
def continue_generation():
    engine.is_paused = False
    return {"status": "ok"}


@route("/flush_cache")
def flush_cache():
    if not engine.fault("keeps cache"):
        engine.cache.clear()
    return Response("Cache flushed.\n")


@route("/begin_weight_update")
def begin_weight_update(selector):
    session.append(selector)
    return outcome("a weight-update session is already open" if session[1:] else None)


@route("/end_weight_update")
def end_weight_update():
    return outcome(None if session and session.pop() else "no weight-update session is open")


@route("/update_weights_from_tensor")
def update_weights_from_tensor(serialized_named_tensors, load_format, selector, flush_cache):
    if not session or len(serialized_named_tensors) != len(engine.ranks):
        return outcome("it needs a session, and one payload per engine rank")
    if engine.fault("inside"):
        return {"success": False, "message": "Failed to update parameter online"}
    if load_format.endswith(".update"):
        engine.note("sparse")
    ranks = engine.ranks[: -1 if engine.fault("skips a rank") else None]
    try:
        assert load_format in options.custom_weight_loader
        for rank, payload in zip(ranks, serialized_named_tensors, strict=False):
            pkgutil.resolve_name(load_format)(rank, pickle.loads(base64.b64decode(payload)))
    except Exception:  # noqa: BLE001 - nothing in the scheduler catches it
        os._exit(1)
    return outcome()


@route("/update_weights_from_disk")
def update_weights_from_disk(model_path, flush_cache):
    try:
        engine.load(model_path)
    except RuntimeError as error:
        return outcome(f"Failed to update weights: {error}.")
    return outcome()


@route("/weights_checker")
def weights_checker(action, selector):
    def digest(tensor):
        return hashlib.md5(tensor.view(torch.uint8).numpy()).hexdigest()

    return outcome(ranks=[{"checksums": {n: digest(t) for n, t in r.tensors.items()}} for r in engine.ranks])


@route("/generate", key="api-key")
def generate(input_ids, sampling_params, stream, cache_salt, return_logprob, top_logprobs_num):
    own = SimpleNamespace(**sampling_params)
    ends = {*own.stop_token_ids, engine.config["eos_token_id"]}

    def error(message):
        return f"data: {json.dumps({'error': {'message': message, 'code': 400}})}\n\n"

    async def events():
        while engine.is_paused:
            await asyncio.sleep(0.01)
        if len(input_ids) + max(own.max_new_tokens, 6) > context or not own.top_k:
            yield error("Requested token count exceeds the model's maximum context length, or top_k is 0.")
            return
        chosen, tops, top_k = [], [], max(own.top_k, 0)
        drawn = engine.draw(
            input_ids, cache_salt, own.max_new_tokens, own.temperature, top_k, own.top_p, own.sampling_seed
        )
        for count, (token, logits, _) in enumerate(drawn, 1):
            if count == 3 and engine.fault("dies"):
                os._exit(1)
            if count == 3 and engine.fault("refuses"):
                reason = {"type": "abort", "message": "Internal server error", "status_code": 500}
                yield f"data: {json.dumps({'output_ids': [], 'meta_info': {'finish_reason': reason}})}\n\n"
                break
            is_raw = sampler.SGLANG_RETURN_ORIGINAL_LOGPROB or not own.temperature
            logprobs = (logits if is_raw else logits / own.temperature).log_softmax(-1)
            listed = [token, *logprobs.topk(top_logprobs_num).indices.tolist()]
            entries = [(logprobs[n].item() if logprobs[n].isfinite() else None, n, None) for n in listed]
            chosen.append(entries[0]), tops.append(entries[1:])
            reason = "stop" if token in ends else "length" if count == own.max_new_tokens else None
            if reason or len(chosen) == own.stream_interval:
                meta = {"finish_reason": reason and {"type": reason}, "output_token_logprobs": chosen}
                meta |= {"output_top_logprobs": tops} if top_logprobs_num else {}
                event = {"output_ids": [each[1] for each in chosen], "meta_info": meta}
                yield f"data: {json.dumps(event)}\n\n"
                chosen, tops = [], []
                await asyncio.sleep(0)
            if reason:
                break
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


uvicorn.run(Starlette(routes=routes), host=options.host, port=options.port, access_log=False)
