"""Mirrors on a real S3 server, over bad links. scripts/check-mirror.sh runs these."""

import datetime
import ipaddress
import shutil
import ssl

import psutil
import pytest
from benchmark.bucket import BUCKET, KEY, SECRET, Link, credentials, seaweed
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pulse_p2p import Halted, InputError, NetworkError
from pulse_p2p.mirror.versions import Mirrored
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records.invite import Invite
from tests.support.mirrors import Published, exported
from tests.support.nodes import eventually
from tests.support.weights import Run, assert_same


@pytest.fixture(scope="module")
def server():
    with seaweed() as port:
        (weed,) = [child for child in psutil.Process().children() if child.name() == "weed"]
        assert {each.laddr.ip for each in weed.net_connections()} == {"127.0.0.1"}
        yield port


@pytest.fixture
def link(server, monkeypatch):
    with Link(server, round_trip=0.05, rate=100e6 / 8) as link:
        for name, value in credentials(link.port).items():
            monkeypatch.setenv(name, value)
        yield link


@pytest.fixture
def alone(link, request):
    return {"mirror": f"s3://{BUCKET}/{request.node.originalname}/{link.port}", "mirror_only": True}


def large():
    """Several parts to a snapshot, and to a dense patch."""
    return Run(tensors=5, size=2_500_000, rate=1e-4)


@pytest.mark.parametrize("fault", ["is_down", "is_silent", "is_full"])
def test_an_outage_holds_nothing_up(link, nodes, alone, caplog, fault):
    run = Published(nodes.publisher(merge=False, **alone), Run())
    run.add()
    run.reaches(nodes, follower := nodes.follower(run.publisher.invite, "a", **alone))
    setattr(link, fault, True)
    assert run.add(5, mirrored=False) == 6
    words = {"is_down": "cannot be written to", "is_silent": "does not answer", "is_full": "it answers 507"}
    eventually(lambda: words[fault] in caplog.text)
    assert follower.version == 1
    setattr(link, fault, False)
    run.reaches(nodes, follower)
    assert {via for _, via in nodes.vias("a")[1:]} == {"patch"}


def test_a_trainer_starts_while_the_bucket_is_down(link, nodes, alone):
    link.is_down = True
    run = Published(nodes.publisher(merge=False, **alone), Run())
    run.add(3, mirrored=False)
    follower = nodes.follower(run.publisher.invite, "a", **alone)
    link.is_down = False
    run.reaches(nodes, follower)


def test_connections_that_keep_being_cut(link, nodes, alone):
    link.cuts_after = 7e6
    run = Published(nodes.publisher(merge=False, **alone), large())
    follower = nodes.follower(run.publisher.invite, "a", **alone)
    run.add(6)
    run.reaches(nodes, follower)
    with Mirrored(alone["mirror"], Invite.parse(run.publisher.invite)) as mirrored:
        assert_same(exported(mirrored, 3, nodes.folder), run[3])
    assert link.cuts > 3


def test_a_slow_bucket_falls_behind_drops_old_versions_and_catches_up(link, nodes, alone):
    link.rate = 300_000
    run = Published(nodes.publisher(merge=False, **alone), Run(rate=1e-3))
    follower = nodes.follower(run.publisher.invite, "a", tuning={"patience": 5}, **alone)
    run.add(30, mirrored=False)
    assert parts_of(run.publisher).node.mirror.last < 30
    run.reaches(nodes, follower)
    link.rate = 1e8
    for _ in range(16):
        run.add()
    eventually(lambda: link.requests["POST"] + link.requests["DELETE"])
    run.publisher.close()
    with Mirrored(alone["mirror"], Invite.parse(run.publisher.invite)) as mirrored:
        oldest = mirrored.manifests()[0].version
        assert oldest > 1
        assert_same(exported(mirrored, oldest, nodes.folder), run[oldest])


def test_two_trainers(link, nodes, alone, tmp_path):
    run = Published(nodes.publisher(merge=False, **alone), Run())
    run.add()
    with pytest.raises(InputError, match="another swarm"):
        nodes.publisher("stranger", **alone)
    shutil.copytree(tmp_path / "trainer", tmp_path / "copy")
    copy = Published(nodes.publisher("copy", merge=False, **alone), Run(seed=1))
    run.add(mirrored=False)
    assert isinstance(eventually(lambda: run.publisher.node.error), Halted)
    copy.add()
    copy.reaches(nodes, nodes.follower(run.publisher.invite, "a", **alone))


@pytest.mark.parametrize("wrong", ["AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"])
def test_wrong_credentials_are_an_error_that_does_not_show_them(
    link, nodes, alone, monkeypatch, caplog, wrong
):
    caplog.set_level("DEBUG")
    monkeypatch.setenv(wrong, "hunter2")
    with pytest.raises(InputError, match="access is denied") as raised:
        nodes.publisher(**alone)
    said = f"{raised.getrepr(style='native')}{caplog.text}"
    assert not [secret for secret in (KEY, SECRET, "hunter2") if secret in said]


def test_https_alone_through_a_proxy(server, nodes, tmp_path, monkeypatch):
    """The trainer writes with S3, and a node with no credentials reads what the invite names."""
    from safetensors.torch import save_file

    with Link(server, tls=certified(tmp_path)) as secure, Link(secure.port) as proxy:
        common = {
            "SSL_CERT_FILE": str(tmp_path / "cert.pem"),
            "HTTPS_PROXY": f"http://127.0.0.1:{proxy.port}",
        }
        for name, value in (
            common | credentials(secure.port, "https") | {"NO_PROXY": "", "no_proxy": ""}
        ).items():
            monkeypatch.setenv(name, value)
        save_file(Run().weights, tmp_path / "model.safetensors")
        public = f"https://127.0.0.1:{secure.port}/{BUCKET}/https"
        flags = ["--mirror", f"s3://{BUCKET}/https", "--public-mirror", public, "--mirror-only"]
        trainer = nodes.process("trainer", "publish", tmp_path / "model.safetensors", *flags, is_fresh=True)
        invite = trainer.wait("ready")["invite"]
        for name in credentials(0):
            monkeypatch.delenv(name)
        node = nodes.process("node", "join", invite, "--mirror-only", is_fresh=True)
        assert node.wait("synced")["digest"] == trainer.wait("published")["digest"]
        for each in (trainer, node):
            process = psutil.Process(each.process.pid)
            assert {c.raddr and c.raddr.port for c in process.net_connections()} == {proxy.port}
            assert not process.children() and each.stop() == 0
            assert KEY not in (said := f"{each.events}{each.log}") and SECRET not in said
        assert proxy.tunnels >= 2
    homes = [path for name in ("trainer", "node") for path in (tmp_path / name).rglob("*") if path.is_file()]
    assert not [path for path in homes if SECRET.encode() in path.read_bytes()]


def test_an_unknown_authority_is_named(server, tmp_path):
    with (
        Link(server, tls=certified(tmp_path)) as secure,
        Mirrored(f"https://127.0.0.1:{secure.port}/{BUCKET}", Invite(bytes(32), bytes(16), ())) as mirrored,
        pytest.raises(NetworkError, match="SSL_CERT_FILE"),
    ):
        mirrored.newest()


def test_a_trainer_that_may_only_read_does_not_start(nodes, alone, monkeypatch):
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    with pytest.raises(InputError, match="access is denied"):
        nodes.publisher(**alone)


def certified(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    day, host = datetime.timedelta(days=1), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(x509.SubjectAlternativeName([host]), False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return context
