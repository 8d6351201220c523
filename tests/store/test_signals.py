from types import SimpleNamespace

import pytest

from pulse_p2p.store.signals import ROLLBACK, TRAINING, Signals


def test_a_command_does_not_take_the_answer_to_an_interrupted_one_for_its_own(tmp_path, monkeypatch):
    signals = Signals(tmp_path)
    wishes = []

    def interrupted(_):
        wishes.append((tmp_path / ROLLBACK).read_bytes())
        raise KeyboardInterrupt

    def answer_the_earlier():
        own = (tmp_path / ROLLBACK).read_bytes()
        (tmp_path / ROLLBACK).write_bytes(wishes[0])  # which the trainer has been at work on
        signals.answer(ROLLBACK, "back to {}".format)
        (tmp_path / ROLLBACK).write_bytes(own)

    turns = iter([answer_the_earlier, lambda: signals.answer(ROLLBACK, "back to {}".format)])
    with signals.holding(TRAINING):
        monkeypatch.setattr("pulse_p2p.store.signals.time", SimpleNamespace(sleep=interrupted))
        with pytest.raises(KeyboardInterrupt):
            signals.ask(ROLLBACK, "5", TRAINING)
        monkeypatch.setattr("pulse_p2p.store.signals.time", SimpleNamespace(sleep=lambda _: next(turns)()))
        assert signals.ask(ROLLBACK, "7", TRAINING) == "back to 7"
    assert [path.name for path in tmp_path.iterdir()] == [TRAINING]


def test_a_command_gets_no_answer_from_a_node_that_has_stopped(tmp_path):
    assert Signals(tmp_path).ask(ROLLBACK, "5", TRAINING) == ""
    assert not list(tmp_path.iterdir())
