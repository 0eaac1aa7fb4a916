"""`gpufleet why`."""

import os
import shutil
import sys
import textwrap
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpufleet.api.errors import InputError
from gpufleet.cli.dispatch import HubCa, TokenFile, _client
from gpufleet.cli.output import Context, Format, Kubeconfig, Output, age, print_gaps, printable, report

if TYPE_CHECKING:
    from gpufleet.dispatch.hub.types import Request
    from gpufleet.dispatch.why import AskHub
    from gpufleet.explain.why.explain import Answer

commands = typer.Typer()

MAX_LINE = 600
MIN_WIDTH = 20
# Arguments of `typer.style`.
_Style = dict[str, Any]
_BOLD, _DIM = {"bold": True}, {"dim": True}
_HEADINGS = {
    "Fine": ("Nothing is wrong", "green"),
    "Waiting": ("Waiting", "yellow"),
    "Blocked": ("Blocked", "red"),
    "Ended": ("Ended", "magenta"),
    "NotAboutGPUs": ("Not about GPUs", "cyan"),
    "Unknown": ("Cannot tell", "yellow"),
}


@commands.command()
def why(
    subject: Annotated[
        str,
        typer.Argument(
            help="pod/NAME, job/NAME, node/NAME, gpu/UUID, gpu/NODE/INDEX, hold/NAME, check/NODE or request/ID."
        ),
    ],
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="The pod's or job's namespace. Default: the context's.")
    ] = None,
    hub: Annotated[str, typer.Option(envvar="GPUFLEET_HUB", help="For a request: the hub's address.")] = "",
    token_file: TokenFile = None,
    hub_ca: HubCa = None,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Say why something waits: who blocks it, since when, what happens next, and what would unblock it."""
    import asyncio

    from gpufleet.explain.why.explain import explain, explain_without_cluster, parse_subject
    from gpufleet.kube.client import Client

    kind, _ = parse_subject(subject, namespace or "default")
    ask_hub = _hub_reader(hub, token_file, hub_ca) if hub and kind == "request" else None
    flags = {
        "cluster": _flags({"kubeconfig": kubeconfig, "context": context}),
        "hub": _flags({"hub": hub, "token-file": token_file, "hub-ca": hub_ca}),
    }

    async def read() -> "Answer":
        try:
            async with Client("gpufleet-cli", kubeconfig, context, brief=True) as client:
                chosen = namespace or client.namespace
                return await explain(client, subject, chosen, ask_hub=ask_hub, flags=flags)
        except InputError as error:
            # Who only submits work to a hub may have no cluster at all.
            if ask_hub is None or flags["cluster"]:
                raise
            return await explain_without_cluster(subject, ask_hub, str(error), flags)

    answer = asyncio.run(read())
    report(answer, output, lambda: print_answer(answer, datetime.now(UTC)))
    print_gaps(answer.gaps)


def _flags(values: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value]


def _hub_reader(url: str, token_file: Path | None, ca_file: Path | None) -> "AskHub":
    from gpufleet.dispatch.client import NotFoundError
    from gpufleet.support.threads import detached

    def ask(name: str) -> "Request | None":
        with suppress(NotFoundError):
            return _client(url, token_file, ca_file).request(name)
        return None

    return lambda name: detached(lambda: ask(name))


def print_answer(answer: "Answer", now: datetime) -> None:
    heading, colour = _HEADINGS[answer.verdict]
    _print_line([(f"{heading}: ", {"bold": True, "fg": colour}), (_line(answer.summary), _BOLD)])
    print()
    corner = "└── " if sys.stdout.encoding.lower().startswith("utf") else "`-- "
    for depth, link in enumerate(answer.chain):
        indent = " " * len(corner) * depth
        subject = _line(link.subject), {"bold": True, "fg": colour if link is answer.chain[-1] else None}
        since = f"  ({_age(link.since, now)})" if link.since else ""
        guide = indent[len(corner) :] + corner if depth else ""
        _print_line([subject, (f" {_line(link.says)}", {}), (since, _DIM)], guide)
        for text in link.evidence:
            _print_line([(f"> {_line(text)}", _DIM)], indent)
    rows = [("Since", f"{answer.since:%Y-%m-%d %H:%M:%S} UTC")] if answer.since and answer.blocker else []
    rows += [("Next", answer.next)] if answer.next else []
    rows += [("Also", text) for text in answer.also]
    if rows:
        print()
    for label, text in rows:
        _print_line([(f"{label + ':':<7}", _BOLD), (_line(text), {})])
    for fix in answer.fixes:
        # As a comment and a whole line, so that both can be pasted into a shell.
        print("", _styled(f"# {_line(fix.does)}", _DIM), _styled(fix.command, {"bold": True, "fg": "cyan"}), sep="\n")


def _print_line(parts: list[tuple[str, _Style]], guide: str = "") -> None:
    """Wraps the text beside `guide` on a terminal. In a pipe nothing is wrapped, so that a line can be searched for."""
    whole = "".join(text for text, _ in parts)
    width = max(shutil.get_terminal_size().columns - len(guide), MIN_WIDTH)
    lines = textwrap.wrap(whole, width, break_on_hyphens=False) if sys.stdout.isatty() else [whole]
    end = 0
    for line in lines:
        start = whole.index(line, end)
        end, offset, pieces = start + len(line), 0, []
        for text, style in parts:
            pieces.append(_styled(text[max(start - offset, 0) : max(end - offset, 0)], style))
            offset += len(text)
        print(_styled(guide, _DIM), *pieces, sep="")
        guide = " " * len(guide)


def _styled(text: str, style: _Style) -> str:
    plain = not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if plain or not (text and style) else typer.style(text, **style)


def _line(text: str) -> str:
    return printable(text if len(text) <= MAX_LINE else text[: MAX_LINE - 3] + "...")


def _age(since: datetime, now: datetime) -> str:
    return f"{age(since, now)} ago"
