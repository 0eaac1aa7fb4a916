"""`gpufleet import`."""

import typer

commands = typer.Typer()
