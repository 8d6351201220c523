import pytest
from playwright.sync_api import expect

from pulse_p2p.monitoring.routes import monitor_app
from pulse_p2p.net.http import HttpServer
from pulse_p2p.records.address import Endpoint
from tests.support.browser import browser, visit
from tests.support.scene import Scene


@pytest.mark.slow
def test_a_peer_that_is_gone_pushes_no_column_off_a_laptops_screen():
    scene, endpoint = Scene(), Endpoint("127.0.0.1", 0)
    busy = {"engine": "transformers", "device": "NVIDIA GeForce RTX 4090", "up": 1_230_000, "down": 456_000}
    scene.hear("workstation-in-the-attic", 5, role="volunteer", reach="punched", serving=5, **busy)
    scene.hear("laptop", 5, "gone", role="volunteer")
    state = scene.state
    with HttpServer(endpoint) as server, browser() as chromium:
        server.serve(monitor_app(endpoint, lambda: state))
        with visit(chromium, server.url, viewport={"width": 1280, "height": 800}) as page:
            expect(page.locator("#peers .note").last).to_contain_text("last seen")
            expect(page.locator("#peers .note").last).to_be_visible()
            hidden = "({ parentElement: box }) => box.scrollWidth - box.clientWidth"
            assert page.locator("#peers").evaluate(hidden) == 0
