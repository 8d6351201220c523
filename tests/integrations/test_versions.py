"""Which releases of TRL the hooks accept, and what differs with other releases of transformers."""

import json
import tomllib
from types import SimpleNamespace

import pytest

from pulse_p2p import InputError
from pulse_p2p.checkpoints import config
from pulse_p2p.engines.hf.decoder import Traits
from pulse_p2p.engines.loadable import check_family
from pulse_p2p.errors import Unservable
from pulse_p2p.integrations.trl import PulseCallback
from pulse_p2p.integrations.trl_settings import check_release
from pulse_p2p.rollouts.request import Chat
from pulse_p2p.rollouts.text.chats import Chats
from tests import ROOT
from tests.support.agent import TOOLS, agent_tokenizer, question
from tests.support.families import family_model


def test_a_trl_below_the_extras_bound_is_refused_with_the_remedy(monkeypatch, tmp_path):
    (wanted,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][
        "trl"
    ]
    for release in ("1.17.0", "0.29.1", "1.9.0.dev0"):
        monkeypatch.setattr("importlib.metadata.version", lambda _, release=release: release)
        with pytest.raises(InputError, match=f"this is {release}.*pip install '{wanted}'"):
            PulseCallback(tmp_path / "home", "127.0.0.1:0")
    monkeypatch.setattr("importlib.metadata.version", lambda _: wanted.removeprefix("trl>="))
    check_release()


@pytest.fixture
def oldest(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.5.3")


@pytest.mark.parametrize(
    ("theirs", "is_named"), [("5.25.1", True), ("5.5.3", False), ("4.57.6", False), ("5.9.0; reboot", False)]
)
def test_a_model_that_cannot_be_read_names_the_trainers_release(oldest, theirs, is_named):
    files = {
        "config.json": json.dumps({"model_type": "of-tomorrow", "transformers_version": theirs}).encode()
    }
    with pytest.raises(Unservable, match="of-tomorrow") as caught:
        check_family(SimpleNamespace(files=lambda: files))
    assert (f"pip install transformers=={theirs}" in str(caught.value)) == is_named


def test_the_oldest_release_that_is_named_is_the_bound():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"transformers>={'.'.join(map(str, config._OLDEST))},<6" in needed


def test_an_old_release_is_given_one_token_at_a_time_after_a_recurrent_state(oldest):
    assert Traits.of(family_model("llama")).resumes and not Traits.of(family_model("qwen3_next")).resumes


def test_an_old_release_refuses_to_parse_calls_and_renders_other_chats(oldest):
    chats = Chats(agent_tokenizer(), "qwen3")
    assert "lookup" in chats.render(Chat(question("red"), TOOLS)) and chats.response_template is None
    with pytest.raises(InputError, match=r"transformers 5\.25 or later"):
        chats.render(Chat(question("red"), TOOLS, parses_calls=True))
