"""`gpufleet dashboard` on a real API server, in real Chromium."""

import asyncio
import os
import re
import shlex
import signal
import sys
import time
from contextlib import ExitStack, asynccontextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest
import pytest_asyncio
import yaml
from aiohttp.test_utils import TestServer
from playwright.async_api import expect

from gpufleet.api.checks import GPUCheckRun, GPUCheckRunSpec
from gpufleet.api.fleetpolicy import FleetPolicy
from gpufleet.api.gpunode import GPUNode, Subject
from gpufleet.api.history import GPUHistory
from gpufleet.api.meta import Metadata
from gpufleet.api.nodehold import NodeHold
from gpufleet.api.repair import GPURepair
from gpufleet.api.sharing import partition_device
from gpufleet.explain import live
from gpufleet.explain.dashboard import board as board_module
from gpufleet.explain.dashboard import server as server_module
from gpufleet.explain.dashboard.board import Board
from gpufleet.explain.dashboard.idle import read_idle
from gpufleet.explain.dashboard.proxy import Proxy
from gpufleet.explain.dashboard.server import application, serving
from gpufleet.explain.report.prometheus import Source, connect
from gpufleet.explain.why.explain import explain
from gpufleet.kube.client import Client
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.pod import Pod
from tests.chart.test_chart import rendered
from tests.explain.dashboard.browser import chromium, opened
from tests.explain.dashboard.large import LargeFleet
from tests.explain.dashboard.scene import EXAMPLE_VALUES, OUTDATED, add_job_pod, add_repair, record_idle_gpus, set_scene
from tests.explain.fleet import (
    XID_79,
    add_claim,
    add_gpu_pod,
    add_hold,
    add_node,
    add_plugin_node,
    ago,
    incident,
    inventory,
    pci,
    put,
    set_status,
)
from tests.kube.support import relayed
from tests.prometheus import prometheus
from tests.support import eventually, free_port, kubectl

pytestmark = pytest.mark.asyncio(loop_scope="module")
shared = pytest_asyncio.fixture(scope="module", loop_scope="module")

MARKUP = '<img src="x" onerror="document.title=1"><b id="planted">'
CONTEXT = "prod eu; echo '$HOME' <b>"
PHONE = {"viewport": {"width": 390, "height": 800}, "is_mobile": True, "has_touch": True}


@shared
async def admin(stock_control_plane):
    async with Client("tests", stock_control_plane.kubeconfig) as client:
        await set_scene(client)
        yield client


@shared
async def dashboard(stock_control_plane, admin, tmp_path_factory):
    """It is given a relative path, and a context that is not the current one. A shell would misread both names."""
    config = yaml.safe_load(stock_control_plane.kubeconfig.read_text())
    config["contexts"][0]["name"] = CONTEXT
    kubeconfig = tmp_path_factory.mktemp("home") / "ann's config"
    kubeconfig.write_text(yaml.safe_dump(config))
    command = (sys.executable, "-m", "gpufleet", "dashboard", "--kubeconfig", kubeconfig.name, "--context", CONTEXT)
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE, cwd=kubeconfig.parent)
    try:
        link = (await process.stdout.readline()).split()[1].decode()
        yield SimpleNamespace(link=link, process=process, flags=[f"--kubeconfig={kubeconfig}", f"--context={CONTEXT}"])
    finally:
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 0


@pytest.fixture
def link(dashboard):
    return dashboard.link


@shared
async def browser(tmp_path_factory):
    async with chromium(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


@asynccontextmanager
async def extra_nodes(admin, *names):
    """Nodes of four GPUs that go again, with their holds and repairs, so that tests can share the scene."""
    for name in names:
        await add_node(admin, name)
    try:
        yield
    finally:
        for each in (*await admin.list(NodeHold), *await admin.list(GPURepair)):
            if each.spec.node in names:
                await admin.delete(each)
        for name in names:
            for cls in (GPUNode, Node):
                await admin.delete(await admin.get(cls, name))


async def report(admin, node, **how):
    status = inventory(node, **how)
    await set_status(admin, GPUNode, node, {"gpus": status.gpus, "incidents": status.incidents})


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
        assert (await page.locator("#planted").count(), await page.title()) == (0, f"{CONTEXT} · gpufleet")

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
    async with (
        Client("tests", plane.kubeconfig_for("few", "few")) as client,
        serving(client, Board(client, None), 0) as link,
    ):
        await page.goto(link)
        await expect(page.locator("#gaps")).to_contain_text("resourceclaims.resource.k8s.io is forbidden")
        await expect(page.locator("#repairs")).to_contain_text("Cannot be read")
        await expect(page.locator("[data-node=n1] .unknown")).to_have_count(7)
    await expect(page.locator("#connection")).to_have_text("Offline")
    await page.close()


async def test_five_thousand_nodes_are_tiles_until_a_filter_narrows_them(browser):
    board = Board(cluster := LargeFleet(5000), None)
    async with (
        board.running(),
        TestServer(application(None, board, "key")) as server,
        opened(browser, f"{server.make_url('/')}#key") as page,
    ):
        await expect(page.locator(".tiles button")).to_have_count(5000)
        await cluster.break_a_gpu("n7")
        await expect(page.locator("[data-node=n7].fenced")).to_be_visible()
        await page.locator(".filter", has_text="Fenced").click()
        await expect(page.locator("#shown")).to_have_text("11 of 5,000")
        await expect(page.locator(".card .fenced")).to_have_count(11)


async def expect_dimmed(page, state):
    await expect(page.locator("#connection")).to_have_text(state)
    await expect(page.locator("main")).to_have_css("opacity", "1" if state == "Live" else "0.55")


async def test_a_suspended_server_dims_the_page_and_the_drawer_with_their_true_age(browser, dashboard):
    async with opened(browser, dashboard.link) as page:
        # The browser's clock is an hour ahead of the server's.
        await page.clock.fast_forward("01:00:00")
        await page.get_by_label("GPU 1 of n1").click()
        await expect(page.locator("td.age").first).to_have_text("live")
        await expect_dimmed(page, "Live")

        async def offline_after_ten_seconds():
            # A frame that was on its way can arrive after the first step.
            await page.clock.fast_forward(10_000)
            return await page.locator("#connection").text_content() == "Offline"

        dashboard.process.send_signal(signal.SIGSTOP)
        try:
            await eventually(offline_after_ten_seconds)
            await expect_dimmed(page, "Offline")
            await page.clock.fast_forward("03:00:00")
            for notice in ("#gaps", "#why-outdated"):
                await expect(page.locator(notice)).to_contain_text("What you see is 3 h old")
            await expect(page.locator("td.age").first).to_have_text("3 h")
        finally:
            dashboard.process.send_signal(signal.SIGCONT)
        await expect_dimmed(page, "Live")


async def test_a_restarted_server_dims_the_page_until_its_new_link_is_opened(browser, admin):
    port = free_port()
    async with await browser.new_context() as context:
        await context.clock.install()
        page = await context.new_page()
        async with serving(admin, Board(admin, None), port) as link:
            await page.goto(link)
            await expect_dimmed(page, "Live")
        async with serving(admin, Board(admin, None), port) as link:
            await expect_dimmed(page, "Locked")
            await page.clock.fast_forward("03:00:00")
            await expect(page.locator("#gaps")).to_contain_text("What you see is 3 h old")
            await (await context.new_page()).goto(link)
            await expect_dimmed(page, "Live")


async def test_a_silent_api_server_dims_the_page_until_the_watches_have_caught_up(
    browser, stock_control_plane, admin, tmp_path, monkeypatch
):
    async with (
        extra_nodes(admin, "quiet"),
        relayed(stock_control_plane, tmp_path) as relay,
        Client("tests", relay.kubeconfig) as client,
        serving(client, Board(client, None), 0) as link,
        opened(browser, link) as page,
    ):
        await expect_dimmed(page, "Live")
        with monkeypatch.context() as quicker:
            quicker.setattr(live, "PROBE_SECONDS", 0.1)
            quicker.setattr(live, "SILENT_SECONDS", 1)
            relay.stall()
            await report(admin, "quiet", faulty=[0])
            await expect_dimmed(page, "Stale")
            await expect(page.locator("#gaps")).to_contain_text(f"no answer from the API server at {client.server}")
            shown = datetime.fromisoformat(await page.locator("#gaps time").get_attribute("datetime"))
            assert datetime.now(UTC) - shown >= timedelta(seconds=live.SILENT_SECONDS)
            # The connections that were open stay dead.
            relay.resume()
            await expect(page.get_by_label("GPU 0 of quiet, Fenced")).to_be_visible()
        await expect_dimmed(page, "Live")


async def test_the_clicked_hold_is_explained_and_its_copied_command_releases_it_in_this_cluster(
    browser, dashboard, admin, tmp_path
):
    permissions = ["clipboard-read", "clipboard-write"]
    async with extra_nodes(admin, "twice"), opened(browser, dashboard.link, permissions=permissions) as page:
        await expect(page.locator("#cluster")).to_have_text(CONTEXT + admin.server.removeprefix("https://"))
        await add_hold(admin, "first", "twice", reason="new fans")
        await add_hold(admin, "second", "twice", reason="new cables")
        await page.locator("#holds").get_by_text("new cables").click()
        await expect(page.locator(".verdict")).to_contain_text("ops holds twice: new cables")
        await expect(page.locator("#gpus h3")).to_have_text("GPUs of twice")
        await page.locator("#answer").get_by_text("Copy").click()
        await expect(page.locator("#answer button")).to_have_text("Copied")
        command = await page.evaluate("navigator.clipboard.readText()")
        assert shlex.split(command) == ["gpufleet", "release", "second", *dashboard.flags]

        path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        shell = await asyncio.create_subprocess_shell(command, cwd=tmp_path, env=os.environ | path)
        assert await shell.wait() == 0
        await expect(page.locator("#answer")).to_contain_text("there is no hold second")
        assert await admin.get(NodeHold, "first")


async def test_an_open_drawer_follows_its_gpu(browser, link, admin):
    async with extra_nodes(admin, "moody"), opened(browser, link) as page:
        await page.get_by_label("GPU 1 of moody").click()
        await expect(page.locator(".verdict")).to_contain_text("is healthy, and free")
        await report(admin, "moody", faulty=[1])
        await expect(page.locator("#answer")).to_contain_text(XID_79)
        await report(admin, "moody")
        await expect(page.locator(".verdict")).to_contain_text("is healthy, and free")


async def test_it_shows_who_has_how_much_of_a_gpu(browser, link, admin):
    async with extra_nodes(admin, "split"), opened(browser, link) as page:
        await report(admin, "split", sharing="mig")
        await add_claim(admin, "small", "split", partition_device(pci(0), "1g.10gb", 6))
        await page.get_by_label("GPU 0 of split, in use, default/small (1g.10gb)").click()
        await expect(page.locator("#gpus")).to_contain_text("default/small (1g.10gb)")


async def test_a_released_holds_gpus_are_held_and_then_free(browser, link, admin):
    async with extra_nodes(admin, "back"), opened(browser, link) as page:
        await add_hold(admin, "brief", "back")
        await report(admin, "back", reason="a NodeHold has withdrawn it")
        await expect(page.locator("[data-node=back]")).to_contain_text("held by brief")
        await admin.delete(await admin.get(NodeHold, "brief"))
        await expect(page.locator("[data-node=back]")).to_contain_text("a NodeHold has withdrawn it")
        await expect(page.locator("[data-node=back] .held")).to_have_count(4)
        await expect(figure(page, "fenced")).to_have_text("1")
        await page.get_by_label("GPU 0 of back").click()
        await expect(page.locator(".verdict")).to_contain_text("is returning from a hold")
        await report(admin, "back")
        await expect(page.locator("[data-node=back] .free")).to_have_count(4)


async def test_the_view_survives_reload_back_and_a_copied_address(browser, link):
    async def expect_view(page, search, nodes, subject):
        await expect(page.locator(".card .name")).to_have_text(nodes)
        await expect(page.locator("#search")).to_have_value(search)
        await expect(page.locator("dialog[open] h2")).to_have_text([subject] if subject else [])

    async with opened(browser, link) as page:
        await page.locator("#search").press_sequentially("h100 west")
        await page.locator(".filter", has_text="Fenced").click()
        await page.get_by_label("GPU 1 of n1").click()
        await page.reload()
        copy = await page.context.new_page()
        await copy.goto(page.url)
        assert link.partition("#")[2] not in page.url
        for each in (copy, page):
            await each.bring_to_front()
            await expect_view(each, "h100 west", ["n1"], "gpu/n1/0000:19:00.0")
            await expect(each.locator("#answer")).to_contain_text(XID_79)
        for earlier in [("h100 west", ["n1"]), ("h100 west", ["n1", "n2", "n3"]), ("", ["n1", "n2", "n3"])]:
            await page.go_back()
            await expect_view(page, *earlier, None)


async def test_a_search_finds_and_marks_pods_holds_and_addresses(browser, link, admin):
    def marked(page):
        return page.locator("#map .found").evaluate_all("all => all.map(each => each.dataset.subject)")

    def gpus(node, *indexes):
        return [f"gpu/{node}/{pci(index)}" for index in indexes]

    async with extra_nodes(admin, "n6"), opened(browser, link) as page:
        spec = {"node": "n6", "owner": "ops", "scope": "Devices", "devices": [pci(2)], "reason": "ticket 4711"}
        blocker = {"kind": "FleetPolicy", "name": "default", "reason": "Budget", "message": "the budget is used up"}
        await put(admin, NodeHold, "queued", {"phase": "Queued", "blockers": [blocker]}, spec=spec)
        await add_plugin_node(admin, "n7")
        await add_gpu_pod(admin, "by-plugin", "n7", 1)
        await add_gpu_pod(admin, "unplaced", "", 64, "Pending")
        await put(admin, Pod, "no-gpu", namespace="default", spec={"containers": [{"name": "a", "image": "a"}]})
        for search, expected in {
            "pod/train-0": gpus("n1", 2, 3, 4, 5),
            "new driver": gpus("n2", *range(8)),
            "Ticket 4711": gpus("n6", 2),
            "n3 00000000:1A:00.0": gpus("n3", 2),
            "PCI:0000:1f:00": [*gpus("n1", 7), *gpus("n2", 7), *gpus("n3", 7)],
            "by-plugin": ["pod/default/by-plugin"],
        }.items():
            await page.locator("#search").fill(search)
            await expect(page.locator("#map .found")).to_have_count(len(expected))
            assert await marked(page) == expected
        await page.locator("#search").fill("")
        await expect(page.locator("#pending b")).to_have_text(["unplaced"])
        await page.locator("#search").fill("unplaced")
        await expect(page.locator("aside .entry")).to_have_count(1)
        for _ in range(2):
            await page.keyboard.press("Enter")
        await expect(page.locator("#answer")).to_contain_text("pod/default/unplaced")
        await admin.delete(await admin.get(GPUNode, "n7"))


async def test_a_repairs_outcome_stays_for_an_hour_below_the_open_repairs(browser, link, admin):
    async with extra_nodes(admin, "cured"), opened(browser, link) as page:
        await add_repair(admin, "cured", 0, "Repairing")
        row = page.locator("#repairs .entry", has_text="cured")
        await row.focus()
        ended = {"phase": "Succeeded", "message": "a reset healed it", "finishedAt": ago(minutes=50)}
        await set_status(admin, GPURepair, "cured-0", ended)
        await expect(page.locator("#repairs .entry").last).to_contain_text(re.compile("Succeeded.*healed it5. min ago"))
        await expect(row).to_be_focused()
        await set_status(admin, GPURepair, "cured-0", {"finishedAt": ago(minutes=61)})
        await expect(row).to_have_count(0)
        await expect(page.locator("#repairs .entry:focus")).to_have_count(1)


async def test_a_check_in_progress_is_listed_and_explained(browser, link, admin):
    made = GPUCheckRun(metadata=Metadata("burn-in"), spec=GPUCheckRunSpec("burn", "tested"))
    async with extra_nodes(admin, "tested"), opened(browser, link) as page:
        run = await admin.create(GPUCheckRun, made.manifest())
        await page.locator("#checks .entry", has_text="burn").click()
        await expect(page.locator("#answer")).to_contain_text(re.compile("check burn on .* is in progress"))
        await admin.delete(run)
        await expect(page.locator("#checks")).to_contain_text("No GPU is being tested")


async def test_the_focus_stays_when_its_node_changes(browser, link, admin):
    async with extra_nodes(admin, "f1", "f2"), opened(browser, link) as page:
        gpu = page.get_by_label("GPU 1 of f1")
        await gpu.press("Enter")
        await report(admin, "f1", faulty=[1])
        await expect(page.locator("[data-node=f1] .fenced")).to_have_count(1)
        await page.keyboard.press("Escape")
        await expect(gpu).to_be_focused()

        # Once the node leaves the filter, the focus goes to its neighbour.
        await report(admin, "f2", faulty=[1])
        await page.locator(".filter", has_text="Fenced").click()
        await expect(page.locator(".card .name")).to_have_text(["f1", "f2", "n1"])
        await gpu.focus()
        await report(admin, "f1")
        await expect(page.get_by_label("GPU 1 of f2")).to_be_focused()


async def test_on_a_phone_what_needs_a_person_is_first_and_no_text_is_cut(browser, link, admin):
    name = "gke-research-europe-west4-a3-highgpu-8g-pool-7f3a9c21-x4kq"
    async with extra_nodes(admin, name), opened(browser, link, **PHONE) as page:
        await add_repair(admin, name, 0, message="xid 79: a reboot needs approval, as the plan allows resets. " * 4)
        await expect(page.locator("#repairs")).to_contain_text(name)
        tops = [(await page.locator(each).bounding_box())["y"] for each in ("#repairs", "#capacity", "#fleet")]
        assert tops == sorted(tops)
        cut = await page.locator("html, header *, .card *, .entry *").evaluate_all(
            """all => all.filter(each => each.scrollWidth > each.clientWidth + 1
                || (getComputedStyle(each).overflow === "hidden" && each.scrollHeight > each.clientHeight + 1)
            ).map(each => each.outerHTML.slice(0, 200))"""
        )
        assert cut == []


async def test_a_tripped_breaker_is_first_even_in_a_frozen_fleet(browser, dashboard, admin):
    async with opened(browser, dashboard.link, **PHONE) as page:
        policy = await admin.patch(await admin.get(FleetPolicy, "default"), {"spec": {"frozen": True}})
        tripped = {"trippedAt": ago(minutes=5), "message": "3 nodes have new faults"}
        await set_status(admin, FleetPolicy, "default", {"breaker": tripped})
        first = page.locator("header + *")
        await expect(first).to_contain_text(re.compile("The breaker has tripped.*min ago: 3 nodes have new faults"))
        reset = await first.locator("pre").last.text_content()
        assert shlex.split(reset) == ["gpufleet", "freeze", "--reset-breaker", *dashboard.flags]
        await set_status(admin, FleetPolicy, "default", {"breaker": None})
        await admin.patch(policy, {"spec": {"frozen": False}})
        await expect(first).to_be_hidden()


async def test_a_card_that_keeps_failing_has_a_panel_until_it_is_taken_out(browser, link, admin):
    async with opened(browser, link) as page:
        await expect(page.locator("#repairs")).to_be_visible()
        await expect(page.locator("#failing")).to_be_hidden()
        spec = {"subject": "GPU", "node": "n1", "pci": pci(0), "serial": MARKUP, "state": "Quarantined"}
        await put(admin, GPUHistory, "card", spec=spec)
        await expect(page.locator("#failing .entry")).to_contain_text(f"Serial number {MARKUP}")
        await admin.patch(await admin.get(GPUHistory, "card"), {"spec": {"removed": True}})
        await expect(page.locator("#failing")).to_be_hidden()


async def test_degraded_parts_jobs_in_the_way_and_windows_come_and_go(browser, link, admin):
    async with extra_nodes(admin, "r1", "r2"), opened(browser, link) as page:
        await expect(page.locator("#idle")).to_contain_text("Start gpufleet dashboard with --prometheus URL")
        await expect(page.locator("#windows")).to_contain_text("None is set")
        await expect(page.locator("#degraded")).to_contain_text("No GPU, link or server is degraded")

        slow = incident(1, "width", "inspect", degraded=True, message=MARKUP)
        power = incident(9, "power", "none", subject=Subject.NODE, part="PSU2")
        await set_status(admin, GPUNode, "r1", {"incidents": [slow, power, incident(2, "13", "none", logged=True)]})
        pods = [await add_job_pod(admin, "waits", "r1"), await add_job_pod(admin, "stays", "r2")]
        await admin.patch(await admin.get(Node, "r1"), OUTDATED)
        blocker = {"kind": "Pod", "name": pods[1].key, "reason": "DoNotDisrupt", "message": MARKUP}
        spec = {"node": "r2", "owner": "stack/nvidia", "scope": "GPUs", "priority": "Rollout"}
        await put(admin, NodeHold, "r2", {"phase": "Draining", "blockers": [blocker]}, spec=spec)
        windows = [{"schedule": "@yearly", "durationSeconds": 1}, {"schedule": "@hourly", "durationSeconds": 9000}]
        windows += [{"schedule": f"{ago(minutes=30):%M %H} * * *", "durationSeconds": 3600}]
        policy = await admin.patch(await admin.get(FleetPolicy, "default"), {"spec": {"windows": windows}})

        await expect(page.locator("#degraded small")).to_have_text([f"GPU {pci(1)}", "PSU2 of the node"])
        await expect(page.locator("#jobs b")).to_have_text(["stays", "waits"])
        await expect(page.locator("#jobs .badge")).to_have_text(["Blocks", "Wave 1"])
        await expect(page.locator("#windows .badge")).to_have_text(["Open", "Open", "Closed"])
        await expect(page.locator("#windows .entry").first).to_contain_text(re.compile("Open now.*for 2 h 30 min"))
        await expect(page.locator("#windows .when").first).to_have_text(re.compile(r"closes in 2\d min"))
        for panel in ("#degraded", "#jobs"):
            await expect(page.locator(panel)).to_contain_text(MARKUP)

        await report(admin, "r1")
        await admin.patch(policy, {"spec": {"windows": None}})
        for each in (*pods, await admin.get(NodeHold, "r2")):
            await admin.delete(each)
        await expect(page.locator("#jobs")).to_contain_text("No rollout is about to interrupt a job")
        await expect(page.locator("#degraded .entry, #windows .entry")).to_have_count(0)


async def test_idle_gpus_come_from_prometheus_and_are_unknown_without_it(browser, admin, tmp_path, monkeypatch):
    monkeypatch.setattr(board_module, "PROMETHEUS_SECONDS", 0.2)
    listed = [("train-0", "n1", 2, 600), ("train-0", "n1", 3, 200), (MARKUP, "n1", 4, 20)]
    record_idle_gpus(tmp_path, 3, *listed, ("brief", "n1", 5, 2), ("ended", "n1", 0, 60), ("far", "other", 0, 60))
    with ExitStack() as running:
        url = running.enter_context(prometheus(tmp_path))
        async with (
            connect(Source(url)) as metrics,
            serving(admin, Board(admin, None, prometheus=metrics), 0) as link,
            opened(browser, link) as page,
        ):
            await expect(page.locator("#idle b")).to_have_text(["train-0", MARKUP])
            await expect(page.locator("#idle .entry").first).to_contain_text("2 GPUs on n13 h")
            await expect(page.locator("#idle .note")).to_have_text("The use of 3 GPUs is unknown.")
            await page.locator("#search").fill("idle")
            await expect(page.locator("#map .found")).to_have_count(3)
            found, note = await read_idle(metrics, {}, time.time() + 3600)
            assert found is None and "no recent samples" in note and "monitoring.report=true" in note

            running.close()
            await expect(page.locator("#idle p")).to_have_text(re.compile(f"Cannot query Prometheus at {url}"))
            await expect(page.locator("#idle .entry")).to_have_count(0)


async def test_behind_a_proxy_the_chart_s_rights_are_enough_and_viewers_share_the_work(
    browser, stock_control_plane, admin, monkeypatch
):
    plane, port, asked = stock_control_plane, free_port(), []
    own = [each for each in rendered(f"--values={EXAMPLE_VALUES}") if each["metadata"]["name"] == "gpufleet-dashboard"]
    kubectl(plane.kubeconfig, "apply", "-f-", input=yaml.safe_dump_all(each for each in own if "Role" in each["kind"]))
    monkeypatch.setattr(server_module, "PROXIED_STREAM_SECONDS", 0.5)
    monkeypatch.setattr(server_module, "explain", lambda *args, **more: asked.append(args) or explain(*args, **more))
    kubeconfig = plane.kubeconfig_for("page", "system:serviceaccount:kube-system:gpufleet-dashboard")
    origin = f"http://127.0.0.1:{port}"
    async with (
        Client("tests", kubeconfig) as client,
        serving(client, Board(client, None), port, Proxy.parse("https://gpus.example/fleet")),
        aiohttp.ClientSession(origin, headers={"Host": "gpus.example"}) as session,
    ):

        async def why(subject):
            return await (await session.get("/fleet/api/why", params={"subject": subject})).json()

        await add_gpu_pod(admin, "homeless", "", 64, "Pending")
        made = GPUCheckRun(metadata=Metadata("asked"), spec=GPUCheckRunSpec("burn", "n1"))
        run = await admin.create(GPUCheckRun, made.manifest())
        subjects = ["node/n1", "gpu/n1/1", "hold/upgrade-n2", "check/n1", "pod/default/homeless"]
        answers = await asyncio.gather(*map(why, subjects * 10))
        assert [answer.get("gaps", answer) for answer in answers] == [[]] * 50
        assert len(asked) < 25
        assert "there is no job" in (await why("job/none"))["error"]
        for each in (run, await admin.get(Pod, "homeless", "default")):
            await admin.delete(each)

        for path, headers, status in [
            ("/api/why", {}, 200),
            ("/fleet/api/why", {"Host": "GPUs.example:443", "Origin": "https://gpus.example"}, 200),
            ("/fleet/", {"Sec-Fetch-Site": "cross-site"}, 200),
            ("/fleet/", {"Host": "rebound.example"}, 421),
            ("/fleet/api/frames", {"Origin": "https://other.example"}, 403),
            ("/api/why", {"Sec-Fetch-Site": "same-site"}, 403),
        ]:
            async with session.get(path, headers=headers) as response:
                assert response.status == status, (path, headers)

        async with opened(browser, f"{origin}/fleet?q=n1") as page:
            await expect(page.locator("#connection")).to_have_text("Live")
            await page.get_by_label("GPU 1 of n1").click()
            assert page.url == f"{origin}/fleet/?q=n1&why=gpu/n1/{pci(1)}"
            # The server ends each stream, so that the proxy is asked again.
            async with page.expect_request(re.compile("/api/frames")) as renewed:
                pass
            assert "authorization" not in (await renewed.value).headers
            await page.route(re.compile("/api/frames"), lambda route: route.fulfill(status=401))
            await expect(page.locator("#gaps")).to_contain_text("Reload the page to sign in again")
