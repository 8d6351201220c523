"""A volunteer with another release of transformers, in OTHER_PYTHON. For scripts/check-lowest.sh."""

import os

import pytest
import transformers

from pulse_p2p.demo.process import NodeProcess
from tests.support.batching import alone
from tests.support.families import FAMILIES, family_model
from tests.support.nodes import LONG, LOOPBACK, eventually

pytestmark = pytest.mark.slow


def test_it_serves_the_trainers_model_or_says_why_not(nodes):
    publisher, refused = nodes.publisher(merge=False, audit=1), []
    other = ["bash", "-c", 'shift; exec "$0" "$@"', os.environ["OTHER_PYTHON"]]
    where = ["--home", str(nodes.folder / "a"), "--listen", LOOPBACK, "--device", "cpu"]
    volunteer = NodeProcess("a", ["serve", publisher.invite, *where], prefix=other)
    nodes.callback(volunteer.stop)

    def outcome(version):
        served = (each for each in volunteer.events if each["event"] == "serving")
        refusals = (line for line in list(volunteer.log) if f"Version {version} cannot be served" in line)
        return any(each["version"] == version for each in served) or next(refusals, None)

    for family in FAMILIES:
        version = publisher.publish(model := family_model(family)).result(LONG)
        if (said := eventually(lambda version=version: outcome(version))) is not True:
            assert f"pip install transformers=={transformers.__version__}" in said
            refused.append(family)
            continue
        for each in publisher.generate([[5], [6, 7, 8], [9] * 20], max_tokens=9, ignore_eos=True):
            assert each.audited, family
            assert each.logprobs == pytest.approx(alone(model, each.prompt_ids, each.token_ids), abs=1e-3)
    print(f"With a trainer on {transformers.__version__}, it refused {refused}.")
    assert set(refused) <= {"gemma3", "granitemoehybrid", "mistral3", "qwen3_5_moe"}  # as docs/trainers.md
