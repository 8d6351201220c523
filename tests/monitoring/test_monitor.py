"""`pulse monitor` on a real swarm, and its page in Chromium."""

import json
import re

import httpx2
import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from pulse_p2p.monitoring.routes import monitor_app
from pulse_p2p.net.http import HttpServer
from pulse_p2p.records.address import Endpoint
from tests.support.browser import browser, visit
from tests.support.models import tiny_model, tiny_tokenizer, train
from tests.support.nodes import LONG, LOOPBACK, eventually, pulse, serving
from tests.support.scene import HOSTILE, Scene
from tests.support.terminal import Terminal

pytestmark = pytest.mark.slow

PHONE = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark", "is_mobile": True}


@pytest.fixture(scope="module")
def chromium():
    with browser() as running:
        yield running


def get(url, **options):
    return httpx2.get(url, trust_env=False, verify=False, timeout=LONG, **options)


def scraped(url):
    families = text_string_to_metric_families(get(url + "/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def row(page, name):
    return page.locator("#peers tbody tr").filter(has=page.get_by_role("button", name=name, exact=True))


def test_the_page_follows_a_real_swarm(nodes, chromium):
    model, publisher = tiny_model().bfloat16(), nodes.publisher(files=tiny_tokenizer(), about=HOSTILE[0])
    publisher.publish(model, step=0).result(LONG)
    monitor = nodes.process("monitor", "monitor", publisher.invite, "--web", "0")
    joiner = nodes.process("joiner", "serve", publisher.invite, "--metrics", "0", "--device", "cpu")
    seed = nodes.process("seed", "seed", publisher.invite)
    volunteer = nodes.volunteer(publisher.invite, HOSTILE[0])
    url = monitor.wait("ready")["web"]
    joiner.wait("synced")
    with visit(chromium, url) as page:
        expect(row(page, HOSTILE[0])).to_contain_text(re.compile("serving10volunteeryes.*transformerscpu"))
        train(model, 1, 1e-5)
        publisher.publish(model, step=7).result(LONG)
        serving(publisher, volunteer)
        expect(row(page, "joiner")).to_contain_text("serving20volunteer")
        expect(row(page, "seed")).to_contain_text("synced20seed")
        publisher.ban(next(each.id for each in publisher.volunteers if each.name == "joiner"))
        made = sum(len(each.token_ids) for each in publisher.generate(["a"], n=4, max_tokens=8, timeout=LONG))
        totals = page.locator("#volunteers tbody tr")
        expect(totals).to_contain_text(
            [f"{HOSTILE[0]}{made}4", re.compile("joiner00.*banned: the trainer's op")]
        )
        expect(page.locator("#about")).to_contain_text(re.compile(f"a llama model.*{re.escape(HOSTILE[0])}"))
        eventually(
            lambda: any(each["tokens_per_second"] for each in get(url + "/api/state").json()["rollouts"])
        )
        expect(page.locator("#staleness circle").first).to_contain_text(": 0")
        expect(page.locator("#spread svg")).to_have_attribute(
            "aria-label", re.compile(r"half .* s, all .* s")
        )
        expect(page.locator("#pointed")).to_have_text("3 of 3 have all of it.")

        state = get(url + "/api/state").json()
        published, version = nodes.events["trainer"][-1], state["versions"][-1]
        assert [version[key] for key in ("version", "step", "patch_bytes", "changed")] == [
            published[key] for key in ("version", "step", "patch_bytes", "changed")
        ]
        eventually(lambda: scraped(url)["pulse_patch_trainer_upload_bytes"] >= published["patch_bytes"])
        status = pulse(
            "status", publisher.invite, "--home", nodes.folder / "none", "--listen", LOOPBACK, "--json"
        )
        assert json.loads(status.stdout).keys() == state.keys()
        own = scraped(joiner.wait("ready")["metrics"])
        assert (
            own["pulse_node_version"] == 2
            and own["pulse_node_received_bytes_total"] > state["full_bytes"] / 2
        )
        assert volunteer.follower.node.activity().work.rollouts == 4

        joiner.stop(kill=True)
        expect(row(page, "joiner")).to_contain_text("gone, last seen")
        assert monitor.wait("state", 2)["digest"] == published["digest"]
        assert monitor.stop() == 0
        expect(page.locator("#offline")).to_contain_text("does not answer")

    publisher.close(0)
    monitor = nodes.process("monitor", "monitor", publisher.invite, "--web", "0")  # the seed is not in it
    url = monitor.wait("ready")["web"]
    assert seed.process.poll() is None
    eventually(lambda: "seed" in [peer["name"] for peer in get(url + "/api/state").json()["peers"]])
    assert get(url + "/api/state").json()["versions"][-1]["all_seconds"] is not None


def test_a_thousand_peers_on_a_phone(nodes, chromium):
    scene, endpoint = Scene(), Endpoint("127.0.0.1", 0)
    for number in range(1000):
        scene.hear(f"peer {number}", 5 - number % 3, up=1000 * number)
    for name in HOSTILE:
        scene.hear(name, 0, "constructor", name[:16], device=name)
    state, server = scene.state, nodes.enter_context(HttpServer(endpoint))
    server.serve(monitor_app(endpoint, lambda: state))
    assert get(server.url + "/api/state", headers={"Host": "evil.example"}).status_code == 421
    with visit(chromium, server.url, **PHONE) as page:
        names = page.locator("#peers tbody td:first-child")
        expect(names).to_have_count(100)
        assert page.evaluate("() => document.documentElement.scrollWidth") == 360
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 24)")
        page.get_by_role("button", name="Up*").click()
        expect(names.first).to_have_text("peer 999")
        scene.now += 1
        scene.hear("peer 7", 5, up=10**9)
        state = scene.state
        expect(names.first).to_have_text("peer 7")  # the order outlives an update
        page.get_by_role("button", name="Show all").click()
        expect(names).to_have_count(1006)
        page.get_by_label("Filter peers").fill("ONERROR")
        expect(names).to_have_text([HOSTILE[0]])
        assert page.locator("img").count() == 1


def test_a_reader_finds_sorts_and_copies_what_the_page_shows(nodes, chromium):
    scene, endpoint, long = Scene(), Endpoint("127.0.0.1", 0), "Zo\u00eb of " + "far " * 12 + "away"
    scene.hear("left", 1, "gone")
    scene.hear("joiner", 0, "joining", target=5, done=46, total=100)
    scene.hear("slow", 1, target=2, done=1, total=2)
    scene.hear(long, 5)
    scene.journal(*[5 * 10**8] * 5)  # for a warning
    (server := nodes.enter_context(HttpServer(endpoint))).serve(monitor_app(endpoint, lambda: scene.state))
    with visit(chromium, server.url, **PHONE, permissions=["clipboard-read"]) as page:
        names, id = page.locator("#peers tbody td:first-child"), scene.peer(long)["id"]
        expect(row(page, "slow").locator(".busy")).to_have_text("behind, 50% of v2")
        expect(page.locator("#totals")).to_contain_text("Peers3Up to date*1")
        page.get_by_role("button", name="Lag*").click()
        expect(names).to_have_text(["joiner", "slow", "trainer", long, "left"])
        expect(page.locator("#warnings")).to_be_in_viewport()

        page.locator("#peers th button").last.focus()
        on_top = """() => { const { x, y, height } = document.activeElement.getBoundingClientRect();
            return document.elementFromPoint(x + 2, y + height / 2) === document.activeElement }"""
        for _ in range(12):
            page.keyboard.press("Shift+Tab")
            assert page.evaluate(on_top)
        painted = (
            """(canvas) => [...canvas.getContext("2d").getImageData(150, 0, 1, canvas.height).data].join()"""
        )
        assert "110,160,255" in page.locator("#pieces").evaluate(painted)  # the joiner's share

        for typed, found in (("ko", 0), ("zoe", 1), (f"\u2026{id[-6:]}", 1), (id, 1)):
            page.get_by_label("Filter peers").fill(typed)
            expect(names).to_have_text([long] * found)
        names.first.locator("button").press("Enter")
        expect(page.locator("dialog dd")).to_have_text([long, id])
        page.get_by_label("Copy the id").click()
        assert page.evaluate("() => navigator.clipboard.readText()").strip() == id


def test_on_a_terminal_a_node_and_the_monitor_are_live(nodes):
    publisher = nodes.publisher()
    publisher.publish(tiny_model(layers=16)).result(LONG)
    where = ["--home", nodes.folder / "a", "--listen", LOOPBACK]
    node = nodes.enter_context(
        Terminal("join", publisher.invite, *where, "--name", "[b]x", "--max-download", "200kbit")
    )
    monitor = nodes.enter_context(Terminal("monitor", publisher.invite, *where))
    node.expect(r"will fetch up to.*Joining, version 1: \d+% of .* left")
    monitor.expect(r"\[b\]x +follower +joining [1-9]\d?%")
    assert (monitor.interrupt(), node.interrupt()) == (0, 0)
    node.expect(r"Since it started, this node has sent \d")
