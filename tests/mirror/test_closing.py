from pulse_p2p.errors import HomeError
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.store.stored import Stored
from tests.support.mirrors import Published
from tests.support.nodes import eventually
from tests.support.weights import Run


def test_closing_waits_for_the_snapshot_that_a_mirror_was_stuck_without(nodes, tmp_path, monkeypatch, caplog):
    real = Stored.open

    def open_but_2(self, version, **given):
        if version == 2:
            raise HomeError("It is damaged.")
        return real(self, version, **given)

    monkeypatch.setattr(Stored, "open", open_but_2)
    publisher = nodes.publisher(merge=False, mirror=(tmp_path / "bucket").as_uri(), mirror_only=True)
    (run := Published(publisher, Run(tensors=1))).add()
    run.add(mirrored=False)
    eventually(lambda: "waits for the next snapshot" in caplog.text)
    run.run = Run(tensors=2)  # another layout is stored whole
    run.add(mirrored=False)
    publisher.close()
    assert parts_of(publisher).node.mirror.last == 3
