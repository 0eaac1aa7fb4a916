"""`gpufleet incidents`."""

import typer

commands = typer.Typer()
