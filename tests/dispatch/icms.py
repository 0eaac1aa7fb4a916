"""A stand-in for NVCF's ICMS, and for the servers beside it: OAuth, a chart repository and NvSnap. It records all."""

import json
import re
from collections import namedtuple

from aiohttp import web

Call = namedtuple("Call", "operation path headers body")

ROUTES = {
    "register": "PUT /v1/nvca/clusters/[^/]+/register",
    "credentials": "GET /v1/nvca/clusters/[^/]+/credentials",
    "heartbeat": "POST /v1/nvca/clusters/[^/]+/heartbeat",
    "jwks": "PUT /v1/nvca/clusters/[^/]+/jwks",
    "list": "GET /v1/si/clusters/[^/]+/instances",
    "acknowledge": "PUT /v1/sirs/[^/]+",
    "report": "POST /v1/sirs/[^/]+/[^/]+",
    "token": "POST /token",
    "chart": "GET /charts/.+",
    "capture": "POST /api/v1/checkpoints",
    "checkpoint": "GET /api/v1/checkpoints/.+",
}


class Icms:
    """`answers[operation]` is a JSON body, bytes, a status, or a function of the call that gives one of those."""

    def __init__(self):
        self.calls = []
        self.credentials = {}
        self.answers = {
            "register": lambda call: {"clusterId": "c", "credentials": self.credentials},
            "credentials": lambda call: self.credentials,
            "list": 412,
        }

    async def start(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._answer)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def stop(self):
        await self._runner.cleanup()

    async def _answer(self, request):
        operation = next(
            name for name, route in ROUTES.items() if re.fullmatch(route, f"{request.method} {request.path}")
        )
        text = await request.text()
        call = Call(operation, request.path, request.headers, json.loads(text) if text.startswith("{") else text)
        answer = self.answers.get(operation, {})
        answer = answer(call) if callable(answer) else answer
        if isinstance(answer, int):
            self.calls.append(call._replace(operation=f"refused {operation}"))
            return web.Response(status=answer)
        self.calls.append(call)
        return web.Response(body=answer) if isinstance(answer, bytes) else web.json_response(answer)

    def of(self, operation):
        return [call for call in self.calls if call.operation == operation]

    def last(self, operation):
        calls = self.of(operation)
        assert calls, f"no {operation} yet"
        return calls[-1].body

    def reports(self, instance):
        return [call.body for call in self.of("report") if call.path.endswith(f"/{instance}")]
