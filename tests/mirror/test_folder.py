"""Real nodes, with a folder as their mirror."""

import json
import shutil
import threading
from dataclasses import replace

import httpx2
import psutil
import pytest
import torch
from obstore.store import HTTPStore

from pulse_p2p import BadInvite, Halted, InputError, NetworkError, Publisher
from pulse_p2p.limits import MIRROR_MODELS
from pulse_p2p.mirror.bucket import Bucket
from pulse_p2p.mirror.versions import Mirrored
from pulse_p2p.nodes.trainer.handover import hand_over
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records import wire
from pulse_p2p.records.address import Endpoint
from pulse_p2p.records.invite import Invite, _spell
from pulse_p2p.records.mirror import HEAD, open_head
from pulse_p2p.store.archive import Archive
from pulse_p2p.store.home import Home
from tests.support.mirrors import Published, disk, exported, web_server
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.nodes import LONG, client_of, copy_home, eventually, neighbours, pulse
from tests.support.weights import Run, assert_same

MODEL = 8 * 40_000 * 2


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr("pulse_p2p.mirror.link._POLL_SECONDS", 0.1)


@pytest.fixture(autouse=True)
def patient_claims(monkeypatch):
    """Or a trainer on a slow disk would start first, and be refused later."""
    monkeypatch.setattr("pulse_p2p.nodes.trainer.mirroring._CLAIM_SECONDS", LONG)


@pytest.fixture
def bucket(tmp_path):
    return tmp_path / "a bucket"


@pytest.fixture
def alone(bucket):
    return {"mirror": bucket.as_uri(), "mirror_only": True}


@pytest.fixture
def run(nodes, alone):
    return Published(nodes.publisher(merge=False, **alone), Run())


def sockets():
    own = psutil.Process()
    return {each.laddr for each in own.net_connections() if each.status == "LISTEN"} | set(own.children())


def snapshot_in(bucket, run):
    head = open_head((bucket / HEAD).read_bytes(), Invite.parse(run.publisher.invite).membership)
    return head.chains[-1].snapshots[-1]


def test_nodes_follow_a_mirror_with_no_port_and_no_daemon(nodes, alone, bucket):
    before = sockets()  # which earlier tests have left, and which may go
    run = Published(nodes.publisher(merge=False, **alone), Run())
    early = nodes.follower(run.publisher.invite, "early", **alone)
    for _ in range(3):
        early.wait(run.add(), LONG)
    run.reaches(nodes, early)
    run.reaches(nodes, nodes.follower(run.publisher.invite, "late", **alone))
    assert sockets() <= before and not Invite.parse(run.publisher.invite).contacts
    assert early.node.activity().mirrored == run.publisher.node.activity().mirrored == 3
    assert nodes.vias("early") == [(1, "full"), (2, "patch"), (3, "patch")]
    assert nodes.events["early"][-1]["bytes_from_mirror"] == run.publisher.patch_bytes
    held = b"".join(path.read_bytes() for path in bucket.rglob("*") if path.is_file())
    manifest = parts_of(run.publisher).versions.last
    assert manifest.swarm not in held and manifest.digest not in held
    with pytest.raises(InputError, match="Rollouts do not go through a mirror"):
        run.publisher.generate([[1]])


def test_the_invite_names_a_web_server_which_serves_joiners_while_peers_carry_patches(
    nodes, bucket, monkeypatch
):
    with web_server(bucket.parent) as (port, asked):
        public = f"http://127.0.0.1:{port}/a%20bucket"
        run = Published(nodes.publisher(merge=False, mirror=bucket.as_uri(), public_mirror=public), Run())
        run.add(2)
        slow = {"tuning": {"patience": 600}}
        run.reaches(nodes, peer := nodes.follower(run.publisher.invite, "peer", **slow))
        joined = nodes.events["peer"][0]
        assert joined["bytes_from_mirror"] > MODEL / 2 > joined["bytes_from_trainer"]
        eventually(lambda: neighbours(peer))
        monkeypatch.setattr("pulse_p2p.swarm.sync.mirror._SUPPLIED_SECONDS", LONG)  # however slow peers are
        run.add()
        run.reaches(nodes, peer)
        assert not [path for path in asked if "3.patch" in path]
        run.reaches(nodes, nodes.follower(run.publisher.invite, "walled", mirror_only=True))
        assert Invite.parse(peer.invite).mirror == public


def test_a_failing_mirror_holds_nothing_up_and_catches_up(nodes, run, alone, bucket, caplog):
    run.add()
    follower = nodes.follower(run.publisher.invite, "a", **alone)
    run.reaches(nodes, follower)
    (folder,) = bucket.glob("pulse-????????????????")
    (obstacle := folder / "2.manifest").mkdir()
    assert run.add(3, mirrored=False) == 4
    eventually(lambda: "cannot be written to" in caplog.text and (folder / "2.patch-0").exists())
    assert follower.head.version == 1
    obstacle.rmdir()
    run.reaches(nodes, follower)
    assert {via for _, via in nodes.vias("a")[1:]} == {"patch"}


def test_an_altered_or_rolled_back_mirror_changes_no_weights_and_is_reported(
    nodes, run, alone, bucket, caplog
):
    run.add()
    first = (bucket / HEAD).read_bytes()
    run.add()
    (patch,) = bucket.glob("*/2.patch-0")
    sound = patch.read_bytes()
    patch.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    follower = nodes.follower(run.publisher.invite, "a", **alone)
    eventually(lambda: "2.patch-0 has been altered" in caplog.text)
    invite = Invite.parse(run.publisher.invite)  # whoever has it can seal, but not sign
    name = str(patch.relative_to(bucket)).encode()
    patch.write_bytes(invite.membership.seal(bytes(run.publisher.patch_bytes), name))
    eventually(lambda: "fails its hash" in caplog.text)
    assert_same(nodes.weights(follower), run[1])
    with Mirrored(alone["mirror"], invite) as mirrored, pytest.raises(NetworkError, match="cannot be read"):
        exported(mirrored, 2, nodes.folder)
    patch.write_bytes(sound)
    run.reaches(nodes, follower)

    (bucket / HEAD).write_bytes(first)
    eventually(lambda: "has gone back from version 2 to 1" in caplog.text and "is stale" in caplog.text)
    run.reaches(nodes, follower)
    run.add()
    run.reaches(nodes, follower)
    assert "Filling it anew" in caplog.text
    eventually(lambda: not patch.exists())


def test_two_trainers_cannot_both_write(nodes, run, alone, tmp_path):
    run.add()
    with pytest.raises(InputError, match="belongs to another swarm"):
        nodes.publisher("stranger", **alone)
    follower = nodes.follower(run.publisher.invite, "a", **alone)
    copy_home(run.publisher, tmp_path / "copy")
    copy = Published(nodes.publisher("copy", merge=False, **alone), Run(seed=1))
    run.add(mirrored=False)
    eventually(lambda: run.publisher.node.error)
    with pytest.raises(Halted, match="Another trainer has taken over"):
        run.add()
    copy.add(2)
    copy.reaches(nodes, follower)
    assert 2 not in dict(nodes.vias("a"))


def test_a_new_key_takes_the_mirror_over_with_its_versions(nodes, run, alone, tmp_path):
    run.add(2)
    follower = nodes.follower(run.publisher.invite, "a", **alone)
    run.reaches(nodes, follower)
    run.publisher.close()
    shutil.copytree(tmp_path / "trainer", tmp_path / "stolen")
    hand_over(Home(tmp_path / "trainer"), None, None, None, [], Endpoint("127.0.0.1", 0))
    run.publisher = nodes.publisher(merge=False, **alone)
    with Mirrored(alone["mirror"], Invite.parse(run.publisher.invite)) as mirrored:
        assert_same(exported(mirrored, 2, nodes.folder), run[2])
        run.add()
        assert [each.epoch for each in mirrored.manifests()] == [1, 1, 2]
        assert_same(exported(mirrored, 3, nodes.folder), run[3])
    run.reaches(nodes, follower)
    run.reaches(nodes, nodes.follower(run.publisher.invite, "b", **alone))
    with pytest.raises(Halted, match="epoch 2"):
        nodes.publisher("stolen", **alone)


@pytest.mark.parametrize("flaw", ["it is behind", "a thief has added a version", "and has hidden it"])
def test_a_new_key_keeps_only_a_mirror_that_leads_to_its_grant(nodes, run, alone, bucket, tmp_path, flaw):
    run.add()
    run.publisher.close()
    shutil.copytree(tmp_path / "trainer", tmp_path / "stolen")
    if flaw != "it is behind":
        with nodes.publisher("stolen", merge=False, **alone) as thief:
            forged = Published(thief, Run(seed=1)).add()
        (path,) = bucket.glob(f"*/{forged}.manifest")
        membership = Invite.parse(run.publisher.invite).membership
        raw = membership.unseal(path.read_bytes(), str(path.relative_to(bucket)).encode())
    if flaw == "and has hidden it":  # in place of version 1, behind a head that is sound
        shutil.rmtree(bucket)
    with nodes.publisher(merge=False, **alone if flaw == "and has hidden it" else {}) as run.publisher:
        run.add()
    if flaw == "and has hidden it":
        (path,) = bucket.glob("*/1.manifest")
        path.write_bytes(membership.seal(raw, str(path.relative_to(bucket)).encode()))
    before = {path.name for path in bucket.glob("pulse-????????????????")}
    hand_over(Home(tmp_path / "trainer"), None, None, None, [], Endpoint("127.0.0.1", 0))
    run.publisher = nodes.publisher(merge=False, **alone)
    run.add()
    head = open_head((bucket / HEAD).read_bytes(), Invite.parse(run.publisher.invite).membership)
    assert bool(before & {chain.folder for chain in head.chains}) == (flaw == "it is behind")
    run.reaches(nodes, nodes.follower(run.publisher.invite, "b", **alone))


def test_it_renews_its_snapshot_and_deletes_only_its_own(nodes, alone, bucket, monkeypatch):
    turn, renew = threading.Semaphore(0), Archive.renew
    monkeypatch.setattr(Archive, "renew", lambda *given: turn.acquire(timeout=LONG) and renew(*given))
    run = Published(nodes.publisher(merge=False, **alone), Run(rate=1e-3))
    archive, snapshots = parts_of(run.publisher)._own.archive, 1
    run.add()
    away = nodes.follower(run.publisher.invite, "away", **alone)
    run.reaches(nodes, away)
    away.close()
    (folder,) = bucket.glob("pulse-????????????????")
    theirs = [bucket / "1.manifest", folder / "notes.txt"]
    for path in theirs:
        path.write_text("not the trainer's")
    for _ in range(24):
        version = run.add()
        eventually(lambda: disk(bucket) <= MIRROR_MODELS * MODEL + 2000)
        if archive.is_renewal_due:  # the disk is slow, so the home's snapshot comes after its version
            turn.release()
            eventually(lambda version=version: snapshot_in(bucket, run) == version)
            snapshots += 1
    eventually(lambda: disk(bucket) <= MIRROR_MODELS * MODEL + 2000)
    assert snapshots > 5 and not (folder / "1.index").exists()
    run.publisher.close()
    assert all(path.exists() for path in theirs)
    with Mirrored(alone["mirror"], Invite.parse(run.publisher.invite)) as mirrored:
        oldest, *later = [manifest.version for manifest in mirrored.manifests()]
        assert oldest > 1 and later == list(range(oldest + 1, 26)) and len(later) > 2
        for version in (oldest, oldest + 1, 25):
            assert_same(exported(mirrored, version, nodes.folder), run[version])
        with pytest.raises(InputError, match=f"The oldest that is left is {oldest}."):
            exported(mirrored, 1, nodes.folder)
    run.reaches(nodes, nodes.follower(run.publisher.invite, "away", **alone))


def test_another_model_and_the_grid_go_through_it(nodes, alone):
    publisher = nodes.publisher(merge=False, quantize="int8", **alone)
    follower, served = nodes.follower(publisher.invite, "a", **alone), {}
    for rows in (64, 64, 96):
        version = publisher.publish({"layers.0.weight": torch.randn(rows, 256).bfloat16()}).result(LONG)
        follower.wait(version, LONG)
        served[version] = nodes.weights(follower)
    with Mirrored(alone["mirror"], Invite.parse(publisher.invite)) as mirrored:
        for version, weights in served.items():
            assert_same(exported(mirrored, version, nodes.folder), weights)
    follower.wait(parts_of(publisher).roll_back(2).version, LONG)
    assert_same(nodes.weights(follower), served[2])


def test_a_fleet_from_the_command_line(nodes, bucket, tmp_path):
    model, mirror = tiny_model(), ["--mirror", bucket.as_uri()]
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(tmp_path / "run" / "checkpoint-1")
    trainer = nodes.process("trainer", "publish", tmp_path / "run", *mirror, "--mirror-only")
    invite, first = trainer.wait("ready")["invite"], trainer.wait("published")
    server = nodes.process("server", "serve", invite, *mirror, "--mirror-only", "--api", 0, "--device", "cpu")
    tiny_model(seed=1).save_pretrained(tmp_path / "run" / "checkpoint-2")
    server.wait("serving", 2)
    assert trainer.stop() == 0

    done = pulse("rollback", 1, "--home", tmp_path / "trainer")
    assert (done.returncode, done.stdout) == (
        0,
        "Published the weights of version 1 as version 3, on line 2.\n",
    )
    assert server.wait("synced", 3)["digest"] == first["digest"]
    server.wait("serving", 3)
    reply = client_of(server.wait("ready")["api"]).completions.create(model="", prompt="a", max_tokens=2)
    assert reply.policy_version == 3
    trainer = nodes.process("trainer", "publish", tmp_path / "run", *mirror, "--mirror-only")
    assert trainer.wait("published")["digest"] == first["digest"]  # and not checkpoint-2 again
    server.wait("synced", 4)

    # The snapshot is of version 1, and version 2 was rolled back. A new node serves neither.
    (last,) = bucket.glob("*/4.patch-0")
    last.rename(aside := tmp_path / "aside")
    only = invite, *mirror, "--mirror-only", "--device", "cpu"
    late = nodes.process("late", "serve", *only, "--api", 0, "--metrics", 0)
    late.wait("synced", 3)
    eventually(lambda: "4.patch-0 is missing" in str(late.log))
    aside.rename(last)
    assert late.wait("serving")["version"] == 4
    scraped = httpx2.get(late.wait("ready")["metrics"] + "/metrics", trust_env=False, timeout=LONG)
    assert "pulse_node_mirror_version 4" in scraped.text
    checks = pulse("doctor", *only, "--home", tmp_path / "late", "--json").stdout.splitlines()[1:]
    found = {each["check"]: each for each in map(json.loads, checks)}
    assert list(found) == ["mirror", "memory", "disk", "gpu"] and "version 4" in found["mirror"]["text"]
    assert "Prompts go to" not in str(trainer.log)

    listed = pulse("versions", *mirror, "--invite", invite, "--json").stdout.splitlines()
    assert [(v["version"], v["step"], v["line"]) for v in map(json.loads, listed)][-2:] == [
        (3, 1, 2),
        (4, 1, 2),
    ]
    assert pulse("export", 3, "-o", tmp_path / "out", *mirror, "--invite", invite).returncode == 0
    assert_same(type(model).from_pretrained(tmp_path / "out").state_dict(), model.state_dict())
    unsealed = pulse("versions", *mirror, "--home", tmp_path / "nowhere")
    assert unsealed.returncode == 1 and "--invite" in unsealed.stderr


def test_a_node_without_rollouts_answers_its_own_api_alone(nodes):
    publisher = nodes.publisher(files=tiny_tokenizer())
    publisher.publish(tiny_model()).result(LONG)
    own = nodes.process("own", "serve", publisher.invite, "--no-rollouts", "--api", 0, "--device", "cpu")
    own.wait("serving", 1)
    assert client_of(own.wait("ready")["api"]).completions.create(model="", prompt="a", max_tokens=2).choices
    other = nodes.volunteer(publisher.invite, "other")
    assert len(publisher.generate(["a"], n=4, max_tokens=2)) == 4
    assert [each.id for each in publisher.volunteers] == [other.id]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mirror": "s3://key:hunter2@bucket/run"}, "must have no password"),
        ({"mirror": "s3://bucket/run?token=hunter2"}, "must have no password"),
        ({"mirror": "s3://127.0.0.1:9000/bucket"}, "AWS_ENDPOINT_URL"),
        ({"mirror": "s3://bucket/a//run"}, "single slashes"),
        ({"mirror": "/a/folder"}, "file:///FOLDER"),
        ({"mirror": "file://a/folder"}, "three slashes"),
        ({"mirror": "https://127.0.0.1/run"}, "for a trainer, must be like s3://"),
        ({"mirror_only": True}, "Add --mirror"),
        ({"mirror": "file:///a", "public_mirror": "file:///a"}, "must be like https://"),
        ({"mirror": "file:///a", "mirror_only": True, "api": 0}, "Rollouts do not go"),
        ({"mirror": "file:///a", "mirror_only": True, "announce": "127.0.0.1"}, "--announce is for a swarm"),
    ],
)
def test_bad_options_are_refused_without_repeating_a_secret(tmp_path, options, words):
    with pytest.raises(InputError, match=words) as raised:
        Publisher(tmp_path / "home", "127.0.0.1:0", **options)
    assert "hunter2" not in str(raised.value) and not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    ("name", "value"),
    [("AWS_ENDPOINT_URL", "127.0.0.1:9"), ("AWS_ENDPOINT_URL", ""), ("AWS_SESSION_TOKEN", "hunter2\n")],
)
def test_a_variable_that_the_library_would_panic_on_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=name) as raised:
        Bucket("s3://bucket/run")
    assert "hunter2" not in str(raised.value)


def test_a_trainer_does_not_start_on_a_folder_that_cannot_be_made(nodes, alone, bucket):
    bucket.write_text("a file")
    with pytest.raises(InputError, match="a file is in the way"):
        nodes.publisher(**alone)


@pytest.mark.parametrize(
    "host", ["b.s3.us-east-1.amazonaws.com", "a.r2.cloudflarestorage.com", "a.blob.core.windows.net"]
)
def test_a_web_address_on_a_clouds_own_host_is_read_without_credentials(host):
    assert isinstance(Bucket(f"https://{host}/bucket/run")._store, HTTPStore)  # which sends nothing yet


def test_an_invite_cannot_name_a_folder_and_is_as_before_without_a_mirror():
    invite = Invite(bytes(32), bytes(16), ())
    assert wire.pack(invite) == wire.pack([bytes(32), bytes(16), []])
    public = replace(invite, mirror="https://127.0.0.1/run")
    assert Invite.parse(public.encode()).with_contacts() == public
    with pytest.raises(BadInvite, match="its mirror must be like https://"):
        Invite.parse("pulse1-" + _spell(wire.pack([bytes(32), bytes(16), [], "file:///a"])))
