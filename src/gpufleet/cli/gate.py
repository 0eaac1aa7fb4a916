"""`gpufleet gate`."""

import typer

commands = typer.Typer()
