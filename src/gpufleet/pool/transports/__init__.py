"""What a container needs in order to use a remote GPU, for each way of carrying CUDA calls. No I/O."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from gpufleet.pool.protocol import Enrolment


class Staging(NamedTuple):
    """Secrets may be in `files` only."""

    # They join the libraries in the transport's directory.
    files: Mapping[str, bytes]
    # Further paths in the container, and the name of the file or library that each shows.
    also_at: Mapping[str, str]
    variables: Mapping[str, str]
    # The host's files, each shown at its own path if the host has it.
    host_files: Sequence[str] = ()


class Transport(Protocol):
    # Where a container finds the libraries and files.
    directory: str
    # The library without which nothing works.
    main_library: str
    # Whether its registry gives the same token and client when it is asked again.
    repeatable: bool

    def stage(self, enrolment: Enrolment, libraries: Sequence[str]) -> Staging: ...
