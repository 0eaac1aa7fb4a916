"""The commands that ask the hub."""

import typer

commands = typer.Typer()
