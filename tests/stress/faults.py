"""Seeded schedules of faults, for real cores, writers and weights on the simulated network.

Every commit is compared with what the trainer published, bit for bit. When the faults end the liars stay, and
every honest peer has to reach the trainer's last version.
"""

import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from random import Random

import torch

from pulse_p2p.errors import WaitTimeout
from pulse_p2p.swarm.core import Core
from tests.support.grid import Grid
from tests.support.liars import LIARS
from tests.support.memory import Swarm
from tests.support.weights import Run

_MOST_PEERS, _NEIGHBOURS, _SHAPE = 6, 3, (100, 128)
_FAULTS = ("cut", "partition", "heal", "join", "leave", "restart", "lose", "reshape", "flip", "lie", "slow")
_FAULTS += ("regrid", "finish")
_RARE = ("hand_over", "steal")


class Schedule:
    def __init__(self, seed):
        self.random, self.run = Random(seed), Run(tensors=4, size=_SHAPE, rate=3e-4, seed=seed)
        self.swarm = Swarm(
            seed, Grid() if seed % 3 == 0 else None, patch_cache=self.random.choice([30_000, None])
        )
        self.apart, self.liars, self.names, self.done = set(), set(), iter(range(1000)), Counter()
        self.needs_epoch = False

    def play(self):
        swarm = self.swarm
        self.publish(), self.join(), self.join(), self._dial()
        for _ in range(self.random.randint(8, 24)):
            (action,) = self.random.choices(["publish", *_FAULTS, *_RARE], [8, *[1] * len(_FAULTS), 0.3, 0.3])
            getattr(self, action)()
            self.done[action] += 1
            swarm.run(self.random.choice([0.01, 0.05, 0.3, 0.3, 1, 6]))
            for peer in self._honest():
                with suppress(WaitTimeout), peer.writer.frozen(0) as info:
                    peer.check(info)
        self.heal()
        if self.needs_epoch:
            self.hand_over()
        swarm.settle(*self._honest(), within=600)
        wrongly = [name for p in self._honest() for name, bad in p.dropped if bad and name not in self.liars]
        assert self.done["steal"] or not wrongly, "an honest peer was taken for a liar"
        return self.done

    def publish(self):
        self.swarm.publish(self.run.step())

    def regrid(self):
        self.swarm.grid = None if self.swarm.grid else Grid()
        self.publish()

    def finish(self):
        self.swarm.publish(self.run.weights, is_last=True)

    def cut(self):
        self.swarm.cut(*self.random.sample(sorted(self.swarm.peers), 2))

    def partition(self):
        self.apart = {name for name in sorted(self.swarm.peers) if self.random.random() < 0.5}
        for one in sorted(self.apart):
            for other in sorted(self.swarm.peers.keys() - self.apart):
                self.swarm.cut(one, other)

    def heal(self):
        self.apart = set()

    def join(self):
        if len(self.swarm.peers) <= _MOST_PEERS:
            is_seed = len(self._honest()) > 1 and self.random.random() < 0.2
            self.swarm.add(f"p{next(self.names)}", is_seed=is_seed)

    def leave(self):
        if len(self._honest()) > 2:
            self.swarm.remove(self._any().name)

    def restart(self):
        """It keeps its weights, as from its home folder, and forgets all else."""
        peer = self._any()
        if (info := peer.writer.synced) and peer.core.planner.status.whole and not peer.core.planner._busy:
            self.swarm.isolate(peer.name)
            ledger = peer.core.cache.ledger
            peer.core = Core(ledger.swarm, self.swarm.tuning, Random(self.random.random()), is_trainer=False)
            peer.core.hold(info, (), peer.writer.resume(info, stored=True), self.swarm.now)
            for remembered in ledger.conflict or [ledger.get(ledger.head)] * (ledger.epoch > 1):
                peer.core.announced(remembered, self.swarm.now)

    def lose(self):
        trainer = self.swarm.trainer
        trainer.lose(trainer.author.last.version + 1, self.random.choice([None, [0], [1]]))

    def reshape(self):
        if self.run.master.pop("extra", None) is None:
            self.run.master["extra"] = torch.full((self.random.choice([500, 900]),), self.random.random())

    def flip(self):
        if (peer := self._any()).replica.layout.tensors:
            peer.replica.tensor(self.random.choice(peer.replica.layout.tensors))[7] ^= 1
            peer.flipped = True

    def lie(self):
        if len(self._honest()) > 1 and len(self.liars) < 2:
            self.liars.add((peer := self._any()).name)
            self.random.choice(LIARS)(self.swarm, peer)

    def slow(self):
        peer = self.random.choice([self.swarm.trainer, *self._honest()])
        peer.limit(**{self.random.choice(["up", "down"]): self.random.choice([30_000, 200_000])})

    def steal(self):
        thief, own = (
            self.swarm.copy_trainer(f"thief{next(self.names)}", self._any().name),
            Run(4, _SHAPE, 3e-4, 99),
        )
        for _ in range(self.random.randint(1, 3)):
            self.swarm.publish(own.step(), by=thief)
        self.needs_epoch = True

    def hand_over(self):
        first = self.swarm.trainer.author.last.version + 1 if self.random.random() < 0.3 else None
        self.swarm.hand_over(f"heir{next(self.names)}", first=first)
        self.publish()
        self.needs_epoch = False

    def _honest(self):
        peers = self.swarm.peers.values()
        return [p for p in peers if not p.author and p.work == p._work and p.name not in self.liars]

    def _any(self):
        return self.random.choice(self._honest())

    def _dial(self):
        """As real nodes do, but for the DHT, which here only tells of the head to a node that is cut off."""
        swarm = self.swarm
        for peer in list(swarm.peers.values()):
            wanted = _NEIGHBOURS * (2 if peer.core.planner.starving(swarm.now) else 1)
            others = [
                other
                for other in swarm.peers.values()
                if other is not peer and other.name not in peer.core.neighbours
                if (other.name in self.apart) == (peer.name in self.apart)
                if (other.name, True) not in peer.dropped and (peer.name, True) not in other.dropped
            ]
            if others and len(peer.core.neighbours) < wanted:
                swarm.connect(peer.name, self.random.choice(others).name)
            if not self.apart and int(swarm.now) % 10 == 0:
                peer.core.announced(swarm.trainer.author.last.announcement, swarm.now)
        swarm.at(swarm.now + 1, self._dial)


def attempt(seed):
    torch.set_num_threads(1)
    try:
        return Schedule(seed).play()
    except Exception as error:  # noqa: BLE001 - reported, so that one failure does not hide the others
        return f"seed {seed}: {error!r}"[:300]


def report(count=10_000):
    started, done, failures = time.monotonic(), Counter(), 0
    with ProcessPoolExecutor() as pool:
        for outcome in pool.map(attempt, range(count), chunksize=20):
            if isinstance(outcome, str):
                failures += 1
                print(outcome, flush=True)
            else:
                done += outcome
    print(f"{count} schedules, {failures} failed, in {(time.monotonic() - started) / 60:.0f} min.")
    print(", ".join(f"{number} {action}" for action, number in done.most_common()))
    raise SystemExit(failures > 0)
