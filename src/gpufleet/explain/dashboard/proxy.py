"""The address at which a sign-in proxy publishes the dashboard."""

import re
from typing import NamedTuple, Self

from gpufleet.api.errors import InputError
from gpufleet.support.tls import refuse_clear_text

_URL = re.compile(r"https?://([-.a-z0-9]+|\[[0-9a-f:]+\])(?::\d{1,5})?((?:/[-\w~][-\w~.]*)*)/?", re.I | re.A)


class Proxy(NamedTuple):
    url: str
    # In lower case, and without the port.
    host: str
    # The path without its last slash. Empty for the root.
    prefix: str

    @classmethod
    def parse(cls, url: str) -> Self:
        if not (found := _URL.fullmatch(url)):
            raise InputError(
                "--behind-proxy takes the address that people open, such as https://gpus.example.com/fleet, "
                "with no password, query or fragment"
            )
        refuse_clear_text(url, "--behind-proxy", "people's sign-in cookies would cross the network")
        return cls(f"{url.removesuffix('/')}/", found[1].lower(), found[2])
