"""`gpufleet why`."""

import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
    from rich.console import Console, Group
    from rich.text import Text
    from rich.tree import Tree

    # In a pipe nothing is wrapped, so that a line can be searched for.
    console = Console(width=None if sys.stdout.isatty() else 10 * MAX_LINE)
    heading, colour = _HEADINGS[answer.verdict]
    console.print(Text.assemble((f"{heading}: ", f"bold {colour}"), (_line(answer.summary), "bold")), end="\n\n")
    branch = root = Tree("", hide_root=True, guide_style="dim")
    for link in answer.chain:
        style = f"bold {colour}" if link is answer.chain[-1] else "bold"
        age = f"  ({_age(link.since, now)})" if link.since else ""
        says = Text.assemble((_line(link.subject), style), f" {_line(link.says)}", (age, "dim"))
        branch = branch.add(Group(says, *(Text(f"> {_line(text)}", "dim") for text in link.evidence)))
    console.print(root)
    rows = [("Since", f"{answer.since:%Y-%m-%d %H:%M:%S} UTC")] if answer.since and answer.blocker else []
    rows += [("Next", answer.next)] if answer.next else []
    rows += [("Also", text) for text in answer.also]
    if rows:
        console.print()
    for label, text in rows:
        console.print(Text.assemble((f"{label + ':':<7}", "bold"), _line(text)))
    for fix in answer.fixes:
        console.print()
        # As a comment and a whole line, so that both can be pasted into a shell.
        console.print(Text(f"# {_line(fix.does)}", "dim"), Text(fix.command, "bold cyan"), sep="\n", soft_wrap=True)


def _line(text: str) -> str:
    return printable(text if len(text) <= MAX_LINE else text[: MAX_LINE - 3] + "...")


def _age(since: datetime, now: datetime) -> str:
    return f"{age(since, now)} ago"
