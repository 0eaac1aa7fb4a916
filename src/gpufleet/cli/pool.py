"""`gpufleet pool`."""

import typer

commands = typer.Typer()
