"""`gpufleet dashboard` on a real API server, in real Chromium."""

import asyncio
import signal
import sys
from contextlib import asynccontextmanager

import aiohttp
import pytest
import pytest_asyncio
from aiohttp.test_utils import TestServer
from playwright.async_api import expect

from gpufleet.api.gpunode import GPUNode
from gpufleet.dashboard.board import Board
from gpufleet.dashboard.server import application, serving
from gpufleet.kube.client import Client
from tests.dashboard.browser import chromium
from tests.dashboard.large import LargeFleet
from tests.dashboard.scene import add_repair, set_scene
from tests.insight.fleet import XID_79, add_gpu_pod, add_node, add_plugin_node, inventory
from tests.support import kubectl

pytestmark = pytest.mark.asyncio(loop_scope="module")
shared = pytest_asyncio.fixture(scope="module", loop_scope="module")
expect.set_options(timeout=60_000)

MARKUP = '<img src="x" onerror="document.title=1"><b id="planted">'


@shared
async def admin(stock_control_plane):
    async with Client("tests", stock_control_plane.kubeconfig) as client:
        await set_scene(client)
        yield client


@shared
async def link(stock_control_plane, admin):
    command = ("-m", "gpufleet", "dashboard", f"--kubeconfig={stock_control_plane.kubeconfig}")
    process = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=asyncio.subprocess.PIPE)
    try:
        yield (await process.stdout.readline()).split()[1].decode()
    finally:
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 0


@shared
async def browser(tmp_path_factory):
    async with chromium(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


@asynccontextmanager
async def opened(browser, link, **options):
    """Fails on an error in the page, on anything that its policy refuses, and on a request to anywhere else."""
    page, problems = await browser.new_page(**options), []
    page.on("pageerror", problems.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    page.on("request", lambda request: request.url.startswith(link.partition("#")[0]) or problems.append(request.url))
    await page.goto(link)
    yield page
    await page.close()
    assert problems == []


def figure(page, part):
    return page.locator(f"[data-part={part}] b")


async def test_it_shows_capacity_the_map_waves_and_repairs_and_says_why(browser, link):
    async with opened(browser, link) as page:
        await expect(page.locator(".figure b")).to_have_text(["56", "14", "33", "1", "8", "0"])
        await expect(page.locator("tbody th")).to_have_text(["Local", "Pool", "Slurmhpc"])
        await expect(page.locator("#connection")).to_have_text("Live")
        await expect(page.locator(".card .name")).to_have_text(["n1", "n2", "n3"])
        await expect(page.locator("#repairs")).to_contain_text("Needs approval")
        await expect(page.get_by_label("Wave 1: 0 of 1 node ended, 1 at work")).to_be_visible()
        assert "#" not in page.url
        await page.set_viewport_size({"width": 390, "height": 800})
        assert await page.locator("#capacity .list").evaluate("list => list.scrollWidth - list.clientWidth") == 0

        await page.get_by_label("GPU 1 of n1, Fenced").click()
        await expect(page.locator("#why-title")).to_have_text("gpu/n1/0000:19:00.0")
        await expect(page.locator("#answer")).to_contain_text(XID_79)
        await expect(page.locator("#answer .fix").first).to_contain_text("gpufleet approve")


async def test_the_keyboard_searches_moves_and_asks_in_the_dark(browser, link):
    async with opened(browser, link, color_scheme="dark") as page:
        await expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 22)")
        await expect(page.locator(".card")).to_have_count(3)
        await page.keyboard.type("/NoteBook")
        await expect(page.locator(".card .name")).to_have_text(["n3"])
        for key in ("Enter", "ArrowDown", "ArrowRight", "Enter"):
            await page.keyboard.press(key)
        await expect(page.locator("#why-title")).to_have_text("gpu/n3/0000:19:00.0")
        await page.keyboard.press("Escape")
        await expect(page.get_by_label("GPU 1 of n3")).to_be_focused()


async def test_changes_arrive_and_cluster_text_stays_text(browser, link, admin):
    async with opened(browser, link) as page:
        await expect(figure(page, "total")).to_have_text("56")
        await add_node(admin, "n4", inventory("n4", 1, faulty=[0], model=MARKUP, changes={0: {"reason": MARKUP}}))
        await add_repair(admin, "n4", 0, message=MARKUP)
        await expect(figure(page, "fenced")).to_have_text("2")
        await expect(page.locator("[data-node=n4] p")).to_have_text([MARKUP, MARKUP])
        await page.locator("#repairs").get_by_text(MARKUP).click()
        await expect(page.locator("#answer")).to_contain_text(MARKUP)
        assert (await page.locator("#planted").count(), await page.title()) == (0, "gpufleet")

        # The first node of a vendor's allocator starts the watch of pods.
        await add_plugin_node(admin, "n5")
        await add_gpu_pod(admin, "legacy", "n5", 3)
        for name in ("n4", "n5"):
            await expect(page.locator("[data-node=n5] p").last).to_have_text("1 free, 3 in use")
            await admin.delete(await admin.get(GPUNode, name))
        await expect(page.locator(".card")).to_have_count(3)


async def test_only_the_key_opens_it_and_nothing_can_be_written(browser, link):
    origin, key = link.split("/#")
    signed = {"Authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession(origin) as session:
        for method, path, headers, status in [
            ("GET", "/api/frames", {}, 401),
            ("GET", "/api/why?subject=node/n1", {"Authorization": "Bearer é"}, 401),
            ("GET", "/api/frames", signed | {"Host": "rebound.example"}, 421),
            ("OPTIONS", "/api/frames", {"Origin": "https://other.example"}, 401),
            ("POST", "/api/why", signed, 405),
            ("GET", "/server.py", signed, 404),
        ]:
            async with session.request(method, path, headers=headers) as response:
                assert response.status == status, path
                assert "default-src 'none'" in response.headers["Content-Security-Policy"]
                assert "Access-Control-Allow-Origin" not in response.headers
    async with opened(browser, f"{origin}/#wrong") as page:
        await expect(page.locator("#gaps")).to_contain_text("needs its key")
        await expect(page.locator("main")).to_be_hidden()


async def test_gaps_are_marked_and_so_is_a_server_that_has_gone(browser, stock_control_plane, admin):
    plane = stock_control_plane
    kubectl(plane.kubeconfig, "create", "clusterrole", "few", "--verb=list,watch", "--resource=gpunodes,nodes,pods")
    kubectl(plane.kubeconfig, "create", "clusterrolebinding", "few", "--clusterrole=few", "--user=few")
    page = await browser.new_page()
    async with Client("tests", plane.kubeconfig_for("few", "few")) as client, serving(client, None, 0) as link:
        await page.goto(link)
        await expect(page.locator("#gaps")).to_contain_text("resourceclaims.resource.k8s.io is forbidden")
        await expect(page.locator("#repairs")).to_contain_text("Cannot be read")
        await expect(page.locator("[data-node=n1] .unknown")).to_have_count(7)
    await expect(page.locator("#connection")).to_have_text("Offline")
    await page.close()


async def test_five_thousand_nodes_are_tiles_until_a_filter_narrows_them(browser):
    board = Board(cluster := LargeFleet(5000), None)
    async with (
        board.live.running(),
        TestServer(application(None, board, "key")) as server,
        opened(browser, f"{server.make_url('/')}#key") as page,
    ):
        await expect(page.locator(".tiles button")).to_have_count(5000)
        await cluster.break_a_gpu("n7")
        await expect(page.locator("[data-node=n7].fenced")).to_be_visible()
        await page.locator(".filter", has_text="Fenced").click()
        await expect(page.locator("#shown")).to_have_text("11 of 5,000")
        await expect(page.locator(".card .fenced")).to_have_count(11)
