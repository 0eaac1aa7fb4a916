"""`gpufleet site`."""

import typer

commands = typer.Typer()
