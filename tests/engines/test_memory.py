"""The host memory that a volunteer's engine takes, and what the node says of it."""

import gc
import weakref
from functools import partial

import pytest
import torch

from pulse_p2p.engines.hf import engine, loading
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.nodes import LONG, Nodes, eventually, serving
from tests.support.replicas import replica_tensor

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("memory")) as nodes:
        nodes.trainer = nodes.publisher(files=tiny_tokenizer(), dtype=torch.bfloat16)
        nodes.trainer.publish(tiny_model(width=512, layers=4)).result(LONG)
        nodes.node = nodes.volunteer(nodes.trainer.invite, "a")
        serving(nodes.trainer, nodes.node)
        yield nodes


def test_a_model_goes_to_its_device_without_a_copy_on_the_host(swarm, monkeypatch):
    class NeverCopied(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            result = super().__torch_function__(function, types, arguments, options)
            if not isinstance(result, torch.Tensor):
                return result
            result = result.as_subclass(torch.Tensor)
            assert result.is_meta, function
            return result

    monkeypatch.setattr(loading, "free_memory", lambda: 0)
    monkeypatch.setattr(loading, "_is_faithful", lambda *_: True)  # the meta device has no values
    with swarm.node.follower.writer.frozen(LONG) as info:
        read = partial(replica_tensor, swarm.node.follower.writer.replica)
        model = loading.load(
            info, lambda name: read(name).as_subclass(NeverCopied), torch.device("meta")
        ).model
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def test_on_the_cpu_the_engine_shares_no_memory_with_the_replica(swarm):
    replica = swarm.node.follower.writer.replica
    held = {replica_tensor(replica, name).data_ptr() for name in replica.layout.specs}
    assert held.isdisjoint(tensor.data_ptr() for tensor in swarm.node.engine.loaded.model.parameters())
    model = swarm.node.engine.loaded.model
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_decoding_does_not_use_cudnn_attention(swarm):
    seen, model = [], swarm.node.engine._batcher.reader._model
    with model.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled())):
        swarm.trainer.generate("a", max_tokens=1, timeout=LONG)
    assert seen == [False]


def test_a_model_that_leaves_no_room_to_run_is_freed_at_once(nodes, monkeypatch, caplog):
    publisher = nodes.publisher(files=tiny_tokenizer(), dtype=torch.bfloat16)
    publisher.publish(tiny_model()).result(LONG)
    node, built = nodes.volunteer(publisher.invite, "a"), []
    serving(publisher, node)

    def without_room(model, _most):
        model.cycle = [model]
        built.append(weakref.ref(model))
        raise torch.OutOfMemoryError

    monkeypatch.setattr(engine, "Batcher", without_room)
    gc.disable()  # an idle node may not collect for hours
    try:
        publisher.publish(tiny_model(layers=3)).result(LONG)
        eventually(lambda: "leaves no room" in caplog.text)
        eventually(lambda: built[0]() is None)
    finally:
        gc.enable()
