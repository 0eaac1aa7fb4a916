"""`gpufleet doctor`."""

import typer

commands = typer.Typer()
