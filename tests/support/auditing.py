"""A trainer, and volunteers that it has reason to trust or not."""

from dataclasses import replace

import httpx2
import torch
from prometheus_client.parser import text_string_to_metric_families

from pulse_p2p.engines.hf.engine import TransformersEngine
from pulse_p2p.nodes.trainer.publisher import parts_of
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.nodes import LONG, serving

PROMPT = [40, 41, 42, 43]


class Chooser(TransformersEngine):
    """Draws from seeds of its own while it `cheats`, and reports true log-probabilities."""

    def __init__(self, *, cheats=True):
        super().__init__(torch.device("cpu"))
        self.cheats = cheats

    def add(self, rows, **options):
        super().add({n: replace(row, seed=row.seed + self.cheats) for n, row in rows.items()}, **options)


def record_of(publisher, volunteer):
    return parts_of(publisher).rollouts.members.get(volunteer.id).record


def seasoned(publisher, *volunteers):
    """As if they had long been past their probation."""
    serving(publisher, *volunteers)
    for record in (record_of(publisher, volunteer) for volunteer in volunteers):
        record.rollouts = record.tokens = record.trusted = 10**6


def trainer(nodes, name="trainer", **options):
    events = []
    publisher = nodes.publisher(
        name, dtype=torch.bfloat16, files=tiny_tokenizer(), on_event=events.append, **options
    )
    publisher.publish(tiny_model(), 0).result(LONG)
    publisher.bans = lambda: [event for event in events if event["event"] == "banned"]
    return publisher


def generate(publisher, **settings):
    return publisher.generate(
        PROMPT, **{"n": 4, "max_tokens": 20, "ignore_eos": True, "timeout": LONG} | settings
    )


def metrics(publisher):
    text = httpx2.get(f"{publisher.metrics}/metrics", trust_env=False, timeout=LONG).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}
