"""`quantize="int8"` with real daemons."""

import pytest
import torch

import pulse_p2p
from pulse_p2p.nodes.trainer.handover import hand_over
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records.address import Endpoint
from pulse_p2p.store.home import Home
from tests.support.families import family_model, nudge
from tests.support.grid import Grid, MatrixRun
from tests.support.models import tiny_tokenizer
from tests.support.nodes import LONG, serving
from tests.support.weights import assert_same


def test_scales_last_through_restarts_and_a_handover(nodes):
    run, grid = MatrixRun(), Grid()

    def spread(publisher):
        version = publisher.publish(weights := run.step()).result(LONG)
        assert follower.wait(version, LONG) == version
        assert_same(nodes.weights(follower), grid.served(weights))
        publisher.close(0)

    publisher = nodes.publisher(quantize="int8", approve=True)
    follower = nodes.follower(invite := publisher.invite, "a")
    spread(publisher)
    follower.close()
    follower = nodes.follower(invite, "a")
    with pytest.raises(pulse_p2p.InputError, match=r"int8.*none"), nodes.publisher() as forgetful:
        forgetful.publish(run.weights)
    spread(nodes.publisher(quantize="int8"))
    hand_over(Home(nodes.folder / "trainer"), None, None, nodes.folder / "heir", [], Endpoint("127.0.0.1", 0))
    spread(nodes.publisher("heir", quantize="int8"))
    assert [via for version, via in nodes.vias("a") if version > 1] == ["patch"] * 2
    grid.exact = set(run.master)
    spread(heir := nodes.publisher("heir", quantize="none"))
    assert parts_of(heir).versions.runs.protections.approve


def test_experts_are_codes_and_routers_are_not_and_an_honest_volunteer_passes_its_audits(nodes):
    publisher = nodes.publisher(dtype=torch.bfloat16, quantize="int8", files=tiny_tokenizer(), audit=1)
    volunteer = nodes.volunteer(publisher.invite, "a")
    for family in ("qwen3_moe", "gpt_oss", "deepseek_v3"):
        model = family_model(family)
        for _ in range(2):
            nudge(model)
            publisher.publish(model).result(LONG)
            serving(publisher, volunteer)
        assert volunteer.events[-1]["via"] == "sparse"
        for name, served in volunteer.engine.loaded.model.state_dict().items():
            trained = model.state_dict()[name].to(served.dtype)
            assert (served - trained).norm() <= 0.02 * trained.norm(), name
            if name.endswith(("mlp.gate.weight", "router.weight", "bias", "experts.gate_up_proj")):
                assert torch.equal(served, trained) != name.endswith("gate_up_proj"), name
    assert all(rollout.audited for rollout in publisher.generate(["a"], n=4, max_tokens=8, timeout=LONG))


def test_fp32_weights_are_cast_even_with_keep_and_a_volunteer_is_told_of_the_rounding(nodes, caplog):
    caplog.set_level("INFO", "pulse_p2p")
    publisher, weights = nodes.publisher(quantize="int8", dtype="keep"), MatrixRun().weights
    publisher.publish({name: tensor.float() for name, tensor in weights.items()}).result(LONG)
    (follower := nodes.follower(publisher.invite, "a")).wait(1, LONG)
    assert_same(nodes.weights(follower), Grid().served(weights))
    assert "rounded to 8 bits" in caplog.text


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"quantize": "int8", "dtype": torch.float32}])
def test_settings_that_cannot_work_are_refused_at_once(tmp_path, options):
    with pytest.raises(pulse_p2p.InputError, match=r"int8|8-bit"):
        pulse_p2p.Publisher(tmp_path / "home", "127.0.0.1:0", **options)
    assert not (tmp_path / "home").exists()
