"""Our replies are vLLM's. Its own are recorded; check_vllm.py asks the real one."""

import pytest
import transformers

from pulse_p2p.engines.catalog import make_engine
from tests.clients import dialect
from tests.support.engines import real_engine
from tests.support.families import HAS_NEW_TRANSFORMERS
from tests.support.nodes import LONG, Nodes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def apis(request, tmp_path_factory):
    """With `--engine-python`, the volunteer runs that engine."""
    real, urls = real_engine(request.config), {}
    with Nodes(tmp_path_factory.mktemp("dialect")) as nodes:

        def api(model):
            if model not in urls:
                folder = dialect.save(model, nodes.folder / f"saved-{model}")
                publisher = nodes.publisher(model, api=0)
                publisher.publish(transformers.AutoModelForCausalLM.from_pretrained(folder)).result(LONG)
                engine = real and make_engine(real.name, real.device, None, real.python, real.arguments)
                nodes.volunteer(publisher.invite, f"for-{model}", engine)
                publisher.generate("a", max_tokens=1, timeout=10 * LONG)
                urls[model] = publisher.api
            return urls[model]

        yield api


@pytest.mark.parametrize(
    ("model", "name"), [(m, name) for m, each in dialect.REQUESTS.items() for name in each]
)
def test_a_reply_agrees_with_vllms(apis, model, name):
    if model == "agent" and not HAS_NEW_TRANSFORMERS:
        pytest.skip("this release of transformers parses no replies")
    dialect.assert_agree(dialect.ask(apis(model), *dialect.REQUESTS[model][name]), dialect.recorded()[name])


def test_each_setting_changes_the_reply_that_is_compared():
    replies = dialect.recorded()
    names = ["plain", "logit_bias", "repetition", "presence", "frequency", "min_tokens", "ignore_eos", "stop"]
    assert len({tuple(replies[name]["choices"][0]["token_ids"]) for name in names}) == len(names)
