"""`gpufleet hub`."""

import typer

commands = typer.Typer()
