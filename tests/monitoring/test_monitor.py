"""`pulse monitor` on a real swarm, and its page in Chromium."""

import json
import re
import threading
from types import SimpleNamespace

import httpx2
import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from pulse_p2p.cli.overview import overview
from pulse_p2p.monitoring.routes import monitor_app
from pulse_p2p.net.http import HttpServer
from pulse_p2p.records.address import Endpoint
from pulse_p2p.store.signals import PAUSE, Signals
from tests.support.browser import browser, visit
from tests.support.models import tiny_model, tiny_tokenizer, train
from tests.support.nodes import LONG, LOOPBACK, eventually, pulse, serving
from tests.support.scene import HOSTILE, Scene
from tests.support.terminal import Terminal

pytestmark = pytest.mark.slow

PHONE = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark", "is_mobile": True}
SPACED = "two  spaces, and more words than a phone has room for"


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


def states(url):
    return {peer["name"]: peer["state"] for peer in get(url + "/api/state").json()["peers"]}


def state_of(page, name):
    return row(page, name).locator("td").nth(1)


def is_on_a_phone(cell):
    return sum(map(cell.bounding_box().get, ("x", "width"))) <= PHONE["viewport"]["width"]


def test_the_page_follows_a_real_swarm(nodes, chromium, monkeypatch):
    """One swarm lives through all the steps, since most of them wait for its next reports."""
    monkeypatch.setattr("pulse_p2p.net.presence._ACCOUNT_SECONDS", 1.1)
    swarm = SimpleNamespace(nodes=nodes, model=tiny_model().bfloat16())
    swarm.publisher = nodes.publisher(files=tiny_tokenizer(), about=HOSTILE[0], approve=True)
    swarm.publisher.publish(swarm.model, step=0).result(LONG)
    invite = swarm.publisher.invite
    swarm.status = ["status", invite, "--home", nodes.folder / "none", "--listen", LOOPBACK]
    monitor = nodes.process("monitor", "monitor", invite, "--web", "0")
    swarm.joiner = nodes.process("joiner", "serve", invite, "--metrics", "0", "--device", "cpu")
    seed = nodes.process("seed", "seed", invite)
    swarm.volunteer, swarm.follower = nodes.volunteer(invite, HOSTILE[0]), nodes.follower(invite, SPACED)
    swarm.url = monitor.wait("ready")["web"]
    with visit(chromium, swarm.url, is_hasty=True, **PHONE) as page:
        volunteers_wait_for_approval_and_one_is_banned(swarm, page)
        a_version_spreads_and_rollouts_come(swarm, page)
        assert monitor.wait("state", 2)["digest"] == nodes.events["trainer"][-1]["digest"]
        the_other_pauses_and_takes_a_patch(swarm, page)
        swarm.joiner.stop(kill=True)
        answers_are_slow(swarm, page)
        the_other_leaves(swarm, page)
        the_trainer_stops_and_then_ends_the_run(swarm, page)
        assert monitor.stop() == 0
        expect(page.locator("#offline")).to_contain_text("does not answer")

    swarm.follower.close()
    monitor = nodes.process("monitor", "monitor", invite, "--web", "0")  # the seed is not in the invite
    url = monitor.wait("ready")["web"]
    eventually(lambda: states(url)["seed"] != "gone")
    assert (seed.stop(), monitor.stop()) == (0, 0)

    url = nodes.process("monitor", "monitor", invite, "--web", "0").wait("ready")["web"]
    first = get(url + "/api/state").json()
    assert {peer["name"] for peer in first["peers"]} == {"trainer", "joiner", "seed", HOSTILE[0], SPACED}
    assert first["versions"][1]["all_seconds"] is not None and first["lag"] and first["rollouts"]
    with visit(chromium, url) as page:
        expect(page.locator("#shown")).to_have_text("5 of 5 shown.")
        expect(page.locator("#counted")).to_have_text("2 of 2 shown, 1 banned")
        expect(page.locator("#as-of")).to_contain_text("As of")


def volunteers_wait_for_approval_and_one_is_banned(swarm, page):
    notices, standings = page.locator("#warnings"), page.locator("#volunteers td:nth-child(2)")
    expect(notices).to_contain_text("Nobody can generate: 2 volunteers are not approved.")
    expect(standings).to_have_text(["unapproved"] * 2)
    expect(state_of(page, "joiner")).to_have_text("unapproved")
    expect(state_of(page, "joiner")).to_have_class(re.compile("busy"))
    assert row(page, SPACED).locator("button").first.inner_text() == SPACED
    swarm.joiner.wait("synced")

    page.get_by_role("button", name="State*").click()  # so the rows will change places
    (focused := row(page, "joiner").locator("button").first).focus()
    swarm.publisher.approve(swarm.volunteer.id)
    swarm.publisher.ban(next(each.id for each in swarm.publisher.roster if each.name == "joiner"))
    expect(page.locator("#peers td:nth-child(2)")).to_have_text(["banned", "serving", *["synced"] * 3])
    expect(focused).to_be_focused()
    expect(notices).to_be_empty()
    expect(state_of(page, "joiner")).to_have_class(re.compile("bad"))
    assert all(map(is_on_a_phone, [state_of(page, "joiner"), *standings.all()]))
    page.get_by_label("Filter peers").fill("banned")
    expect(page.locator("#peers td:first-child")).to_have_text(["joiner"])
    page.get_by_label("Filter peers").fill("")


def a_version_spreads_and_rollouts_come(swarm, page):
    publisher, url = swarm.publisher, swarm.url
    expect(row(page, HOSTILE[0])).to_contain_text(re.compile("serving10volunteeryes.*transformerscpu"))
    train(swarm.model, 1, 1e-5)
    publisher.publish(swarm.model, step=7).result(LONG)
    serving(publisher, swarm.volunteer)
    expect(row(page, "joiner")).to_contain_text("banned20volunteer")
    expect(row(page, "seed")).to_contain_text("synced20seed")
    made = sum(len(each.token_ids) for each in publisher.generate(["a"], n=4, max_tokens=8, timeout=LONG))
    expect(page.locator("#volunteers tbody tr")).to_contain_text(
        [f"{HOSTILE[0]}good{made}4", re.compile("joinerbanned: the trainer's op.*00")]
    )
    expect(page.locator("#about")).to_contain_text(re.compile(f"a llama model.*{re.escape(HOSTILE[0])}"))
    eventually(lambda: any(each["tokens_per_second"] for each in get(url + "/api/state").json()["rollouts"]))
    expect(page.locator("#staleness circle").first).to_contain_text(": 0")
    expect(page.locator("#spread svg")).to_have_attribute("aria-label", re.compile(r"half .* s, all .* s"))
    expect(page.locator("#pointed")).to_have_text("4 of 4 have all of it.")

    published = swarm.nodes.events["trainer"][-1]
    eventually(lambda: scraped(url)["pulse_patch_trainer_upload_bytes"] >= published["patch_bytes"])
    state, keys = get(url + "/api/state").json(), ("version", "step", "patch_bytes", "changed")
    assert [state["versions"][-1][key] for key in keys] == [published[key] for key in keys]
    expect(page.locator("#warnings")).not_to_contain_text("carrying")  # one small patch, to dialable peers
    own = scraped(swarm.joiner.wait("ready")["metrics"])
    assert own["pulse_node_version"] == 2 and own["pulse_node_received_bytes_total"] > state["full_bytes"] / 2
    assert swarm.volunteer.follower.node.activity().work.rollouts == 4


def the_other_pauses_and_takes_a_patch(swarm, page):
    Signals(swarm.volunteer.follower.node.home.path).set(PAUSE, True)
    train(swarm.model, 2, 1e-5)
    swarm.publisher.publish(swarm.model, step=8).result(LONG)
    expect(row(page, HOSTILE[0])).to_contain_text("paused30")
    why = "Nobody can generate: 1 volunteer is banned, 1 volunteer is paused."
    expect(page.locator("#warnings")).to_contain_text(why)
    status = json.loads(pulse(*swarm.status, "--json").stdout)
    assert status.keys() == get(swarm.url + "/api/state").json().keys()
    assert why in overview(status, 80).plain


def answers_are_slow(swarm, page):
    is_free = threading.Event()
    for busy in (swarm.publisher, swarm.volunteer.follower, swarm.follower):
        busy.node.post(lambda: is_free.wait(LONG))
    try:
        expect(page.locator("#warnings")).to_contain_text("The swarm answers slowly")
        assert not re.search("No peer|no volunteer|Stale", page.locator("#warnings").inner_text())
    finally:
        is_free.set()


def the_other_leaves(swarm, page):
    swarm.volunteer.follower.close()
    expect(state_of(page, HOSTILE[0])).to_contain_text("gone, last seen")
    assert is_on_a_phone(row(page, HOSTILE[0]).locator("td").nth(2))
    expect(page.locator("#as-of")).to_be_hidden()
    expect(page.locator("#pace")).to_be_visible()


def the_trainer_stops_and_then_ends_the_run(swarm, page):
    swarm.publisher.close(0)
    expect(page.locator("#as-of")).to_contain_text("As of")
    expect(page.locator("#tokens svg")).to_have_attribute("aria-label", "tokens \u2013")
    expect(page.locator("#pace")).to_be_hidden()
    expect(state_of(page, "joiner")).to_contain_text("gone, last seen")  # which was killed
    expect(page.locator("#warnings")).to_contain_text("no volunteer is online, only 1 follower.")
    assert pulse("finish", "--home", swarm.nodes.folder / "trainer").returncode == 0
    expect(page.locator("#warnings")).to_have_text("The run is over.")
    expect(page.locator("#tokens svg")).to_have_attribute("aria-label", "tokens 0")
    expect(row(page, "trainer")).to_contain_text("40trainer")  # with the last version, and under its name


def test_a_thousand_peers_on_a_phone(nodes, chromium):
    scene, endpoint = Scene(), Endpoint("127.0.0.1", 0)
    for number in range(1000):
        scene.hear(f"peer {number}", 5 - number % 3, up=1000 * number)
    for name in HOSTILE:
        scene.hear(name, 0, "constructor", name[:16], device=name)
    state, server = scene.state, nodes.enter_context(HttpServer(endpoint))
    server.serve(monitor_app(endpoint, lambda: state))
    assert get(server.url + "/api/state", headers={"Host": "evil.example"}).status_code == 421
    with visit(chromium, server.url, is_hasty=True, **PHONE) as page:
        names = page.locator("#peers tbody td:first-child")
        expect(names).to_have_count(100)
        assert page.evaluate("() => document.documentElement.scrollWidth") == 360
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 24)")
        page.get_by_role("button", name="Up*").click()
        expect(names.first).to_have_text("peer 999")
        (last := names.last.locator("button")).focus()
        leaving = last.inner_text()
        scene.now += 1
        scene.hear("peer 7", 5, up=10**9)
        state = scene.state
        expect(names.first).to_have_text("peer 7")  # the order outlives an update
        expect(page.locator(":focus")).to_have_text(leaving)  # though it is no longer among the first 100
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
