"""`gpufleet offload`."""

import typer

commands = typer.Typer()
