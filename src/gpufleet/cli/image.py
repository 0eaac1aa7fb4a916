"""`gpufleet verify-image`."""

import typer

commands = typer.Typer()
