"""`gpufleet dashboard`."""

import typer

commands = typer.Typer()
