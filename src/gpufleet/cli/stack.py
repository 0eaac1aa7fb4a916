"""`gpufleet render`."""

import typer

commands = typer.Typer()
