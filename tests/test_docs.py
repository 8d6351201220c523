"""The manual's examples, run as they are written but on loopback; and its links and lists."""

import math
import re
import shlex

import openai
import pytest
import torch
import typer

import cuda_ops
import pulse_p2p
from pulse_p2p.cli.main import app
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.monitoring import metrics
from pulse_p2p.monitoring.telemetry import Telemetry
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records.address import Contact, Endpoint
from tests import ROOT
from tests.support import forks
from tests.support.engines import standin_environment
from tests.support.memory import Swarm
from tests.support.models import grpo_trainer, tiny_model, tiny_tokenizer, train
from tests.support.nodes import LONG, LOOPBACK, client_of, pulse
from tests.support.scene import Scene
from tests.support.weights import Run, assert_same, clone

PAGES = {
    str(path.relative_to(ROOT).with_suffix("")).removeprefix("docs/"): path
    for path in sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
}
TEXTS = {name: path.read_text() for name, path in PAGES.items()}
SIGNS = {"publish": "published", "serve": "serving", "monitor": "state", "seed": "ready"}


def found(pattern):
    return {page: each for page, text in TEXTS.items() if (each := re.findall(pattern, text, re.MULTILINE))}


def test_the_commands(nodes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained("runs/grpo/checkpoint-1")
    commands, running = found(r"^    pulse (.*?)(?: +#.*)?$"), {}
    words = {
        **dict.fromkeys(["~/vllm", "build/engines/vllm"], str(standin_environment(tmp_path))),
        "0.0.0.0:31337": LOOPBACK,
        "8000": "0",
        "8080": "0",
    }
    last = commands.pop("internet")  # it starts the trainer again
    others = dict.fromkeys(line for lines in commands.values() for line in lines if line not in last)
    for line in [*others, *last]:
        name, *rest = (words.get(word, word) for word in shlex.split(line, comments=True))
        rest += ["--home", "publish" if name in ("invite", "volunteers", "report") else name]
        rest += [] if name in ("volunteers", "report") else ["--listen", LOOPBACK]
        rest += ["--device", "cpu"] if name == "serve" else []
        if name == "publish" and "--quantize" not in rest:  # every page's trainer has the same home
            rest += ["--quantize", "none"]
        if name not in SIGNS or "--help" in rest:
            done = pulse(name, *rest)
            assert done.returncode == 0 and done.stdout, (line, done.stderr)
            if name == "invite":  # it remembers the seed too
                assert pulse(name, "--home", "publish").stdout.strip() == words["INVITE"]
            continue
        assert name not in running or running[name].stop() == 0
        running[name] = node = NodeProcess(line, [name, *rest], prefix=forks.prefix())
        nodes.callback(node.stop)
        node.wait(SIGNS[name], int(name != "seed"))
        ready = node.wait("ready")
        if name == "publish":
            words["INVITE"] = ready["invite"]
        elif name == "seed":
            words["ADDRESS"] = ready["addresses"][0]
        elif name == "serve":
            if "--engine" in rest:  # a stand-in, whose tokens cannot be replayed
                peer = Contact.parse(ready["addresses"][0]).id
                assert pulse("volunteers", "approve", peer, "--home", "publish").returncode == 0
            trainer = client_of(running["publish"].wait("ready")["api"])
            reply = trainer.completions.create(model="", prompt="a", max_tokens=2)
            assert reply.policy_version == running["publish"].wait("published")["version"]
    assert (tmp_path / "model" / "config.json").exists()


def test_the_python(nodes, tmp_path, monkeypatch):
    blocks = found(r"^```python\n([^`]*(?:`[^`]+)*?)^```")
    publishing, following, patching, kernels = blocks.pop("python")
    (trl, asking, spanning), (http,) = blocks.pop("training"), blocks.pop("http")
    (asynchronous,) = blocks.pop("agents")  # tests/clients/test_agents.py runs its like
    hearing, checking = blocks.pop("trust")
    assert not blocks and compile(asynchronous, "agents", "exec")

    def run(block, **names):
        exec(
            block,
            names := {"pulse_p2p": pulse_p2p, "torch": torch, "openai": openai, "cuda_ops": cuda_ops} | names,
        )
        return names

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setattr("pulse_p2p.nodes.options.parse_listen", lambda _: Endpoint("127.0.0.1", 0))
    model, copy = tiny_model(), tiny_model(seed=1).bfloat16()
    invite = run(publishing, model=model, steps=2, train_one_step=lambda m: train(m, 0))["publisher"].invite

    nodes.volunteer(invite, "a")
    publisher = nodes.publisher("trainer-home", files=tiny_tokenizer(), dtype=torch.bfloat16, merge=False)
    names = run(asking, publisher=publisher, model=model, step=3, prompts=["a" * 120])
    names["pending"].cancel()
    assert len(names["rollouts"]) == 16
    assert max(run(checking, model=model, rollout=names["rollouts"][0])["margins"]) < 1
    run(hearing, poisoned=(poisoned := set()))["on_event"]({"event": "banned", "rollouts": [4]})
    assert poisoned == {4}
    names = run(spanning.replace("4096", "4"), publisher=publisher, prompts=["a"])
    assert set(names["pending"].result()[0].token_versions) == {publisher.version}
    version = publisher.publish(model).result(LONG)
    run(following, invite=invite, version=version, model=copy)
    assert_same(copy.state_dict(), {name: tensor.bfloat16() for name, tensor in model.state_dict().items()})
    url = str(nodes.client(parts_of(publisher).gateway.for_api(LONG, None), key=None).base_url)
    assert run(http.replace("http://127.0.0.1:8000/v1", url))["reply"].policy_version == version
    publisher.close(0)

    def trainer(_, callbacks, rollout_func):
        from datasets import Dataset

        prompts = Dataset.from_list([{"prompt": "a"}] * 4)
        return grpo_trainer(
            *callbacks, model, prompts, lambda completions, **_: [*map(len, completions)], tmp_path
        )

    assert run(trl, GRPOTrainer=trainer)["trainer"].state.global_step == 2

    steps = Run()
    old, new = steps.weights, steps.step()
    assert_same(run(patching, old=old, new=new, tensors=clone(old))["tensors"], new)
    layer, pair = torch.nn.Linear(2, 2), (torch.ones(3), torch.zeros(3))
    run(
        kernels,
        model=layer,
        indices=torch.tensor([3]).int(),
        values=torch.tensor([7.0]),
        tensors=pair,
        scores=torch.zeros(1, 3),
        seeds=[1],
        positions=[0],
        pairs=[pair],
        new=torch.ones(1, 4),
        codes=(codes := torch.zeros(1, 4, dtype=torch.int8)),
        scales=torch.zeros(1),
        dtype=torch.bfloat16,
    )
    assert layer.weight[1, 1] == 7 and pair[1].tolist() == [1, 1, 1] and codes.tolist() == [[120] * 4]


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", TEXTS[page]):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_every_flag_key_and_metric_is_listed():
    commands = typer.main.get_command(app).commands.values()
    options = [each for command in commands for each in command.params if each.param_type_name == "option"]
    options = [each for each in options if not each.hidden]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    assert flags - set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", TEXTS["commands"])) == set()
    state = Scene().state
    exposed = metrics.of_swarm(state)
    trainers = [*metrics.of_volunteers([]), *metrics.of_audit({}, {math.inf: 0}, 0, 0)]
    trainers += metrics.of_pace({"seconds": None, "waiting": 0, "running": 0, "remedy": None}, {})
    exposed += metrics.of_node(Telemetry(Swarm().trainer.core).activity(), trainers)
    names = [
        *state,
        *state["peers"][0],
        *state["versions"][0],
        *re.findall(r"TYPE pulse_(\w+)", exposed.decode()),
    ]
    assert [name for name in names if f"`{name}`" not in TEXTS["monitoring"]] == []
