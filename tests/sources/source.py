"""Reads an engine's source without importing it, and records what an adapter would send."""

import ast
import inspect
import json
from collections import defaultdict
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from pulse_p2p.records.work import Row, Sampling

ROOT = Path(__file__).parents[2] / "build" / "engines"


@cache
def tree(path):
    return ast.parse((ROOT / path).read_text())


def find(path, *names):
    """A class, function or assignment, by its nested names."""
    node = tree(path)
    for name in names:
        named = (n for n in ast.walk(node) if n is not node and name in _names(n))
        node = next(named, None)
        assert node, f"{path} has no {name}"
    return node


def _names(node):
    if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        return [node.name]
    targets = getattr(node, "targets", [node.target] if isinstance(node, ast.AnnAssign) else [])
    return [getattr(target, "id", None) for target in targets]


def strings(node):
    return {n.value for n in ast.walk(node) if isinstance(n, ast.Constant) and isinstance(n.value, str)}


def words(node):
    """Its strings, names and attributes."""
    return strings(node) | {getattr(n, "id", None) or getattr(n, "attr", None) for n in ast.walk(node)}


def fields(node):
    """Of a class or a function: each one's annotation, and whether it must be given."""
    if isinstance(node, ast.ClassDef):
        own = [n for n in node.body if isinstance(n, ast.AnnAssign)]
        return {n.target.id: (n.annotation, n.value is None) for n in own}
    given = node.args.args
    defaults = [None] * (len(given) - len(node.args.defaults)) + node.args.defaults
    pairs = zip(given + node.args.kwonlyargs, defaults + node.args.kw_defaults, strict=True)
    return {
        a.arg: (a.annotation, d is None) for a, d in pairs if a.arg not in ("self", "request", "raw_request")
    }


def assert_fits(values, known):
    assert values.keys() <= known.keys()
    for name, (annotation, is_required) in known.items():
        assert name in values or not is_required, f"{name} is required"
        if name in values and "Literal" in words(annotation):
            assert values[name] in strings(annotation), name


def routes(*paths):
    """Handlers by method and path."""
    found = {}
    for function in (
        n for path in paths for n in ast.walk(tree(path)) if isinstance(n, ast.AsyncFunctionDef)
    ):
        for call in (d for d in function.decorator_list if isinstance(d, ast.Call) and d.args):
            listed = [strings(k.value) for k in call.keywords if k.arg == "methods"]
            for method in listed[0] if listed else [getattr(call.func, "attr", "").upper()]:
                found[method, getattr(call.args[0], "value", None)] = function
    return found


def keys_read(kind):
    """Every key that an adapter takes from a reply."""
    nodes = list(ast.walk(ast.parse(inspect.getsource(kind))))
    keys = [n.slice for n in nodes if isinstance(n, ast.Subscript)]
    keys += [n.args[0] for n in nodes if isinstance(n, ast.Call) and getattr(n.func, "attr", "") == "get"]
    return {key.value for key in keys if isinstance(key, ast.Constant)}


def recorded(kind, folder):
    """Runs every method of an adapter. Returns its command line, its calls, and the body of a rollout."""
    workspace = SimpleNamespace(path=folder, model=folder, key="key", reported_by=lambda _: nullcontext())
    server, calls = kind(workspace, 1), []

    def call(route, body=None, seconds=None, **query):
        calls.append(("GET" if body is None else "POST", route, body or {}, query))
        return defaultdict(lambda: 2, checksums={}, ranks=[], dp_size=1, speculative_algorithm=None)

    with mock.patch.object(server, "call", call):
        for method in ("is_up", "meet", "pause", "resume", "run_job", "reload", "checksums"):
            getattr(server, method)()
        server.scale_logprobs(True), server.scale_logprobs(False)
    row = Row((1, 2), (1 << 63) - 1, Sampling(5, 0.5, 0.9, 0, (3,), top_logprobs=2))
    body = json.loads(json.dumps(server.request(row, "0123abcd")))
    return SimpleNamespace(command=server.command("bfloat16", list(kind.on_cpu)), calls=calls, rollout=body)
