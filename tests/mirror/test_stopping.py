"""A mirror, when its trainer stops or has stopped."""

from pulse_p2p.cli.control import stopped_trainer
from pulse_p2p.errors import HomeError
from pulse_p2p.nodes.options import Dialling
from pulse_p2p.nodes.trainer import handover
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records.invite import Invite
from pulse_p2p.store.home import Home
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


def test_an_heir_rolls_back_through_the_mirror_that_it_has_inherited(nodes, tmp_path, monkeypatch):
    mirror = {"mirror": (tmp_path / "bucket").as_uri(), "public_mirror": "http://127.0.0.1:1/bucket"}
    with nodes.publisher(merge=False, mirror_only=True, **mirror) as publisher:
        Published(publisher, Run(tensors=1)).add(2)
    monkeypatch.setattr(handover, "_look", lambda *_: ([], []))
    handover.hand_over(Home(tmp_path / "trainer"), None, None, tmp_path / "heir", [], None)
    with stopped_trainer(Home(tmp_path / "heir"), Dialling()) as heir:
        version = parts_of(heir).roll_back(1).version
    assert parts_of(heir).node.mirror.last == version == 3
    assert heir.options.mirror_only and Invite.parse(heir.invite).mirror == mirror["public_mirror"]
