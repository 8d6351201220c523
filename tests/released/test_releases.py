"""What a release stored still opens."""

import json
import shutil

import pytest
import transformers
from safetensors.torch import load_file

import pulse_p2p
from pulse_p2p.records.invite import Invite
from tests.support.nodes import LONG
from tests.support.releases import RECORDED, RELEASES
from tests.support.weights import assert_same

each_release = pytest.mark.parametrize("release", RELEASES)


@each_release
def test_its_patch_file_applies_and_its_invite_reads_the_same(release):
    folder = RECORDED / release
    weights = load_file(folder / "version-2.safetensors")
    pulse_p2p.apply(weights, (folder / "2-to-3.patch").read_bytes())
    assert_same(weights, load_file(folder / "version-3.safetensors"))
    invite = (folder / "invite").read_text()
    assert Invite.parse(invite).encode() == invite.strip()


@pytest.mark.parametrize("release", [name for name in RELEASES if (RECORDED / name / "model").exists()])
def test_its_saved_rollouts_are_still_signed_and_replay(release):
    model = transformers.AutoModelForCausalLM.from_pretrained(RECORDED / release / "model").float()
    for saved in json.loads((RECORDED / release / "rollouts.json").read_text()):
        rollout = pulse_p2p.Rollout(**saved)
        assert rollout.check_signatures() == [True]
        assert max(pulse_p2p.replay(model, rollout)) < 0.2
        other = pulse_p2p.Rollout(**saved | {"seed": rollout.seed + 1})
        assert other.check_signatures() == [False] and max(pulse_p2p.replay(model, other)) > 1
        # As the release saved one whose volunteer made no signatures.
        unsigned = pulse_p2p.Rollout(**saved | {"signatures": [rollout.signatures[0] | {"signature": None}]})
        assert unsigned.check_signatures() == [False]
        assert unsigned.tokens_by_volunteer() == {rollout.volunteer: len(rollout.token_ids)}


@each_release
def test_its_home_folders_open_whole_and_carry_on(release, nodes):
    folder = RECORDED / release
    for home in ("trainer", "volunteer"):
        shutil.copytree(folder / home, nodes.folder / home)
    invite, weights = (folder / "invite").read_text(), load_file(folder / "version-3.safetensors")
    is_on_grid = (folder / "served-3.safetensors").exists()
    served = load_file(folder / "served-3.safetensors") if is_on_grid else weights
    with nodes.follower(invite, "volunteer") as alone:
        assert (alone.version, alone.head.step) == (3, 30)
        assert_same(nodes.weights(alone), served)

    publisher = nodes.publisher(quantize="int8" if is_on_grid else None)
    assert sorted(each.approved for each in publisher.roster if each.approved or each.banned) == (
        [False, True] if is_on_grid else []
    )
    assert publisher.version == 3
    assert Invite.parse(publisher.invite).contacts[0].id == Invite.parse(invite).contacts[0].id
    follower = nodes.follower(invite, "volunteer", peers=publisher.addresses)
    weights["bias"][0] += 1
    assert follower.wait(publisher.publish(weights, 40).result(LONG), LONG) == 4
    assert nodes.vias("volunteer") == [(3, "patch"), (4, "patch")]
    assert_same(nodes.weights(follower), served | {"bias": weights["bias"]})
    assert follower.head.about == ("Sums" if is_on_grid else "")
