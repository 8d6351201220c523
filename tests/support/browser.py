"""Chromium, kept to loopback."""

import os
import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.nodes import LONG

# It may stop in the midst of a request.
_SERVER_HAS_STOPPED = re.compile("net::ERR_(CONNECTION|EMPTY_RESPONSE|SOCKET_NOT_CONNECTED)")


@contextmanager
def browser():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "Install Chromium, or name it in CHROMIUM."
    expect.set_options(timeout=1000 * LONG)
    flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


@contextmanager
def visit(chromium, url, is_hasty=False, **options):
    """Fails if the page has an error, opens a dialog, or asks another host for anything."""
    page, trouble = chromium.new_page(**options), []
    page.set_default_timeout(1000 * LONG)
    page.on("pageerror", trouble.append)
    page.on("dialog", trouble.append)
    page.on("console", lambda said: _SERVER_HAS_STOPPED.search(said.text) or trouble.append(said.text))
    page.on("request", lambda request: request.url.startswith(url) or trouble.append(request.url))
    if is_hasty:  # it polls four times as often
        page.add_init_script("{ const real = setTimeout; setTimeout = (run, ms) => real(run, ms / 4) }")
    page.goto(url)
    yield page
    page.close()
    assert trouble == []
