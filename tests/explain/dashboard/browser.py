"""Debian's Chromium, with a font, and with no traffic of its own."""

import os
import re
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from gpufleet_lab.programs import debian

expect.set_options(timeout=60_000)

OFFLINE = (
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@asynccontextmanager
async def chromium(directory):
    root = debian.packages("chromium", ["chromium", "fonts-inter"])
    fonts = directory / "fonts.conf"
    folders = f"<dir>{root}/usr/share/fonts</dir><dir>/usr/share/fonts</dir><cachedir>{directory}</cachedir>"
    fonts.write_text(f"<fontconfig>{folders}</fontconfig>")
    libraries = debian.library_path(root)
    libraries += "".join(f":{each}/pulseaudio" for each in libraries.split(":"))
    variables = {"LD_LIBRARY_PATH": libraries, "FONTCONFIG_FILE": str(fonts), "HOME": str(directory)}
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=root / "usr/lib/chromium/chromium", args=OFFLINE, env=os.environ | variables
        )
        try:
            yield browser
        finally:
            await browser.close()


@asynccontextmanager
async def opened(browser, link, **options):
    """Fails on an error in the page, on anything that its policy refuses, and on a request to anywhere else."""
    context, problems = await browser.new_context(**options), []
    page = await context.new_page()
    await page.clock.install()
    page.on("pageerror", problems.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    root = re.split("[?#]", link)[0]
    page.on("request", lambda request: request.url.startswith(root) or problems.append(request.url))
    async with context:
        await page.goto(link)
        yield page
    assert problems == []
