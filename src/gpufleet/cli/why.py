"""`gpufleet why`."""

import typer

commands = typer.Typer()
