"""What a trainer counts of its runs and its volunteers, without a network."""

import threading
from collections import defaultdict
from types import SimpleNamespace

import pytest

from pulse_p2p.errors import HomeError
from pulse_p2p.monitoring.advice import advise
from pulse_p2p.nodes.trainer import bookkeeper
from pulse_p2p.records import figures as f
from pulse_p2p.rollouts.trainer.turnout import Turnout
from pulse_p2p.store.clerk import Clerk
from pulse_p2p.store.logbook import Logbook


def version(number):
    manifest = SimpleNamespace(patch=None, model_bytes=1000)
    return SimpleNamespace(version=number, manifest=manifest, layout=SimpleNamespace(is_on_grid=False))


@pytest.fixture
def logbook(tmp_path):
    return Logbook(tmp_path)


@pytest.fixture
def books(logbook):
    books = bookkeeper.Bookkeeper(logbook, 1, None, dict)
    books.published(1, version(1))
    return books


def test_a_start_that_counts_nothing_does_not_move_the_end_of_the_last_run(logbook, books):
    books.save()
    (before,) = logbook.runs()
    later = bookkeeper.Bookkeeper(logbook, 1, version(1), dict)
    later.save()
    later.published(2, version(2))
    later.save()
    first, second = logbook.runs()
    assert first == before and (second.number, second.first_version) == (2, 2)


def test_publishing_does_not_wait_for_a_slow_logbook(logbook, books, monkeypatch):
    add, is_through = logbook.add, []

    def slowly(*given):
        publishing = threading.Thread(target=books.published, args=(1, version(2)), daemon=True)
        monkeypatch.setattr(logbook, "add", add)
        publishing.start()
        publishing.join(30)
        is_through.append(not publishing.is_alive())
        add(*given)

    monkeypatch.setattr(logbook, "add", slowly)
    books.save()
    books.save()
    assert is_through == [True] and f.totals(logbook.counts(1))[f.VERSIONS] == 2


def test_counts_outlast_a_failing_disk_and_stay_with_their_run(logbook, books, monkeypatch, caplog):
    def fail(*_):
        raise HomeError("The disk is full.")

    others = []
    with monkeypatch.context() as failing:
        failing.setattr(logbook, "add", fail)
        (clerk := Clerk()).start(books.save, lambda: others.append(1))
        books.count({("a", f.TOKENS): 5})
        clerk.work()
        books.published(2, version(2))
        books.count({("a", f.TOKENS): 7})
        clerk.work()
        assert len(others) >= 2
    clerk.close()
    assert [logbook.counts(run)["a", f.TOKENS] for run in (1, 2)] == [5, 7]
    assert caplog.text.count("The disk is full.") == 1


def test_a_flood_of_identities_takes_bounded_memory_and_stays_in_the_totals(logbook, books, monkeypatch):
    monkeypatch.setattr(bookkeeper, "MAX_MEMBERS", 50)
    books.count({(f"stranger {n}", f.SERVED): 1 for n in range(1000)})
    assert len(books._fresh) < 10 and len(books._page) < 60
    books.save()
    assert f.totals(logbook.counts(1))[f.SERVED] == 1000


def test_a_volunteer_is_reported_as_turned_away_only_once(caplog):
    turnout, told = Turnout(), []
    turnout.on_change = told.append
    for _ in range(100):
        turnout.serves("a")
        turnout.turned_away("a", fits_with_int8=False)
    assert len(caplog.records) == 1
    turnout.turned_away("b", fits_with_int8=True)
    assert [(each["count"], each["fit_with_int8"]) for each in told] == [(1, 0), (2, 1)]


@pytest.mark.parametrize(("patch", "remedy"), [(9000, "int8"), (7_000_000, "seed")])
def test_no_seed_is_advised_for_patches_that_every_neighbour_gets_at_once(patch, remedy):
    sizes = {f.VERSIONS: 5, f.PATCHES: 5 * patch, f.CHUNKS: 40 * patch}
    totals = defaultdict(float, {f.ROLLOUTS: 10, f.TOKENS: 1000, f.SPREADING: 20} | sizes)
    assert advise(totals, is_on_grid=False).remedy == remedy
