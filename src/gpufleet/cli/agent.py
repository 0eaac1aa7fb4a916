"""`gpufleet agent`."""

import typer

commands = typer.Typer()
