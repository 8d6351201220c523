"""`pulse publish` and a volunteer, on a folder that is written as prime-rl's trainer writes its own."""

from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
import torch

from tests.support.families import family_model, nudge
from tests.support.models import tiny_tokenizer
from tests.support.nodes import LONG, Nodes, eventually

PROMPT, TEMPERATURE = [40, 41, 42, 43], 0.7


@contextmanager
def running(folder, tokenizer=None, **settings):
    model, files, outputs = family_model("qwen3_moe", **settings), folder / "files", folder / "outputs"
    broadcasts = outputs / "run" / "broadcasts"
    for part in (model.config, tokenizer or tiny_tokenizer()):
        part.save_pretrained(files)

    def broadcast(step, within=broadcasts):
        nudge(model, 0.5)
        model.save_pretrained(saved := within / f"step_{step}")
        for path in saved.glob("*config.json"):
            path.unlink()
        (saved / "STABLE").touch()
        return saved

    @torch.no_grad()
    def scaled(tokens, prompt=PROMPT):
        logits = model(input_ids=torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
        return (logits / TEMPERATURE).log_softmax(-1)[range(len(tokens)), tokens].tolist()

    outputs.mkdir()
    with Nodes(folder) as nodes:
        trainer = nodes.process("trainer", "publish", outputs, "--files", files, "--api", 0)
        url = (ready := trainer.wait("ready"))["api"]
        client = nodes.enter_context(httpx2.Client(base_url=url, trust_env=False, verify=False, timeout=LONG))
        get, post = client.get, lambda route, **body: client.post(route, json=body)
        assert get("/health").status_code == 503
        broadcast(0)
        volunteer = nodes.volunteer(ready["invite"], "a")
        eventually(lambda: get("/health").status_code == 200)
        yield SimpleNamespace(**locals())
