import asyncio
import contextlib
import json
from urllib.parse import urlsplit

import yaml

from gpufleet.api.meta import Kind, Object


class ConfigMap(Object, kw_only=True):
    KIND = Kind("v1", "ConfigMap", "configmaps")
    data: dict[str, str] = {}


class Relay:
    """A TCP relay to the real API server. When it stalls, connections stay open and carry nothing, for good."""

    def __init__(self, server):
        self._target = urlsplit(server)
        self._flowing = True
        self._epoch = 0
        self._writers = []

    def stall(self):
        self._flowing = False
        self._epoch += 1

    def resume(self):
        """For new connections only."""
        self._flowing = True

    async def serve(self, reader, writer):
        epoch = self._epoch if self._flowing else None
        upstream_reader, upstream = await asyncio.open_connection(self._target.hostname, self._target.port)
        self._writers += [writer, upstream]

        async def pump(source, sink):
            with contextlib.suppress(ConnectionError):
                while data := await source.read(65536):
                    if epoch == self._epoch:
                        sink.write(data)
            if epoch == self._epoch:
                sink.close()

        await asyncio.gather(pump(reader, upstream), pump(upstream_reader, writer))

    def close(self):
        for writer in self._writers:
            writer.close()


@contextlib.asynccontextmanager
async def relayed(control_plane, directory):
    relay = Relay(control_plane.server)
    listener = await asyncio.start_server(relay.serve, "127.0.0.1", 0)
    server = f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    relay.kubeconfig = write_kubeconfig(control_plane, directory / "relayed", server=server)
    with contextlib.closing(relay), contextlib.closing(listener):
        yield relay


def write_kubeconfig(control_plane, path, *, server=None, user=None):
    config = yaml.safe_load(control_plane.kubeconfig.read_text())
    config["clusters"][0]["cluster"]["server"] = server or control_plane.server
    config["users"][0]["user"] = user or config["users"][0]["user"]
    path.write_text(json.dumps(config))
    return path


def kubeconfig_text(server):
    return (
        f"clusters:\n- name: c\n  cluster: {{server: '{server}'}}\nusers:\n- name: u\n  user: {{token: s3cret}}\n"
        "contexts:\n- name: x\n  context: {cluster: c, user: u}\ncurrent-context: x\n"
    )
