"""The changes to a kind that has too many objects to cache."""

from collections.abc import Callable

import msgspec

from gpufleet.kube.client import Client, Page, T, path_of
from gpufleet.kube.informer import Informer, _WatchEvent


class Feed(Informer[T]):
    """Keeps nothing. `on_change(object, gone)` hears of each change, and `on_gap()` that some were missed."""

    def __init__(
        self,
        client: Client,
        cls: type[T],
        on_change: Callable[[T, bool], None],
        on_gap: Callable[[], None],
        *,
        fields: str = "",
        idle_seconds: float,
    ) -> None:
        super().__init__(client, cls, fields=fields, idle_seconds=idle_seconds)
        self._on_change = on_change
        self._on_gap = on_gap

    async def _list(self) -> None:
        page = await self._client.request("GET", path_of(self.kind), {"limit": "1"})
        self._advance(msgspec.json.decode(page, type=Page).metadata.resource_version)
        self._on_gap()
        self.synced.set()

    def _handle(self, event: _WatchEvent) -> None:
        if event.type in ("ERROR", "BOOKMARK"):
            super()._handle(event)
        elif item := self._decode(event.object):
            self._on_change(item, event.type == "DELETED")
            self._advance(item.metadata.resource_version)
