"""A worker's HTTP server: the OpenAI routes with the handoff fields, and the control routes that routers call."""

import asyncio
import json
import logging
import os
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import prometheus_client
from fastapi import FastAPI, Request, Response

from baton_protocol import chunks
from baton_protocol.cluster import WorkerInfo
from baton_protocol.errors import ApiError
from baton_protocol.handoff import CREATED_HEADER, PrefetchRequest, ReleaseRequest
from baton_runtime import bodies, http_server, network, streaming, web
from baton_runtime.errors import StartupError
from baton_runtime.origins import OriginPolicy
from baton_runtime.prometheus import render_metrics
from baton_runtime.settings.commands import WorkerSettings
from baton_runtime.streaming import coalesce_chunks
from baton_workers.api.lifecycle import drain_with_dp_ranks, register_with_router
from baton_workers.api.service import WorkerService
from baton_workers.engine.interface import Engine
from baton_workers.text.model_text import ModelText

GIL_SLICE_SECONDS = 0.0005  # the longest that the event loop waits for the GIL while a thread processes text

log = logging.getLogger(__name__)


class WorkerApp:
    def __init__(self, engine: Engine, text: ModelText, settings: WorkerSettings, url: str) -> None:
        self._engine, self._text, self._settings, self._url = engine, text, settings, url
        self._service = WorkerService(engine, text, settings.served_names)
        self.rejection: str | None = None  # the reason, if a router rejected this worker
        self.app = app = web.create_app(
            "Baton worker",
            {web.CHAT_PATH: self._generate, web.COMPLETIONS_PATH: self._generate},
            keys=[settings.cluster_secret],
            public=(*web.PROBE_PATHS, "/metrics"),
            origin_policy=OriginPolicy(settings.host, exempt=web.PROBE_PATHS),
            lifespan=self._lifespan,
        )
        app.add_route("/release", self._release, ["POST"])
        app.add_route("/prefetch", self._prefetch, ["POST"])
        app.add_route("/reset_prefix_cache", self._reset_prefixes, ["POST"])
        app.add_route("/tokenize", self._tokenize_or_detokenize, ["POST"])
        app.add_route("/detokenize", self._tokenize_or_detokenize, ["POST"])
        app.add_route("/tokenizer_info", self._tokenizer_info, ["GET", "POST"])
        app.add_route("/worker_info", self._worker_info, ["GET"])
        app.add_route("/health", self._health, ["GET"])
        app.add_route("/live", self._live, ["GET"])
        app.add_route("/metrics", self._metrics, ["GET"])

    async def _generate(self, request: Request) -> Response:
        raw = await request.body()  # no size limit: the router enforces the client's, and then adds fields
        stamp = request.headers.get(CREATED_HEADER, "")
        created = int(stamp) if stamp.isdecimal() and len(stamp) < 19 else int(time.time())

        async def respond() -> Response:
            writer = await self._service.generate(raw, chat=request.scope["path"] == web.CHAT_PATH, created=created)
            if writer.sends_ids_first:
                return streaming.Stream(writer.ids_first(), "application/json")
            if writer.streams:
                return streaming.Stream(writer.events(), late_headers=writer.headers)
            body = await writer.json_body()
            if len(body["choices"]) == 1:
                return web.json_response(body, headers=writer.headers())
            return streaming.Stream(coalesce_chunks(chunks.response_parts(body)), "application/json", writer.headers)

        return await streaming.while_connected(request.receive, respond())

    async def _release(self, request: Request) -> Response:
        self._engine.end_leases(str(bodies.validate(ReleaseRequest, await bodies.read_json(request)).disagg_request_id))
        return web.json_response({})

    async def _prefetch(self, request: Request) -> Response:
        """Prefetch a request's KV cache until the router closes the connection."""
        body = bodies.validate(PrefetchRequest, await bodies.read_json(request))
        await streaming.while_connected(request.receive, self._engine.prefetch(str(body.disagg_request_id), body.cache))
        return web.json_response({})

    async def _reset_prefixes(self, request: Request) -> Response:
        await self._engine.reset_prefixes()
        return web.json_response({})

    async def _tokenize_or_detokenize(self, request: Request) -> Response:
        handler = self._service.tokenize if request.scope["path"] == "/tokenize" else self._service.detokenize
        return web.json_response(await streaming.while_connected(request.receive, handler(await request.body())))

    async def _tokenizer_info(self, request: Request) -> Response:
        return web.json_response(self._text.tokenizer_info())

    async def _worker_info(self, request: Request) -> Response:
        return web.json_response((await self._describe()).model_dump())

    async def _live(self, request: Request) -> Response:
        """The liveness probe. A draining worker passes it, so that it is not restarted."""
        if self._engine.load().stuck:
            raise ApiError(503, "The engine loop is stuck.", code="stuck")
        return web.json_response({"status": "ok"})

    async def _health(self, request: Request) -> Response:
        response = await self._live(request)
        if self.app.state.traffic.draining:
            raise ApiError(503, "The worker is shutting down.", code="draining")
        return response

    async def _metrics(self, request: Request) -> Response:
        await self._engine.cache_info()  # refreshes the cache's metrics
        text = render_metrics(prometheus_client.REGISTRY, self._settings.served_names[0])
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _describe(self) -> WorkerInfo:
        engine, cache = self._engine, await self._engine.cache_info()
        load, draining = engine.load(), self.app.state.traffic.draining
        template_defaults = json.dumps(self._settings.default_chat_template_kwargs, sort_keys=True)
        return WorkerInfo(
            role=self._settings.role,
            url=self._url,
            pid=os.getpid(),
            ready=not (draining or load.stuck),
            draining=draining,
            running=load.running,
            waiting=load.waiting,
            max_running=engine.max_running,
            model=self._settings.served_names[0],
            aliases=self._settings.served_names[1:],
            max_model_len=engine.max_model_len,
            sampling_defaults=self._text.defaults.model_dump(include={"temperature", "top_p"}, exclude_none=True),
            backends=engine.backends,
            # A worker that resumes a stream may render its chat again, and must get the same prompt.
            fingerprint=engine.fingerprint | {"--default-chat-template-kwargs": template_defaults},
            cache=cache,
        )

    @asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        await self._engine.connect()
        tasks = [asyncio.create_task(self._register(router)) for router in self._settings.router]
        if self._settings.data_parallel_size > 1:
            tasks.append(asyncio.create_task(drain_with_dp_ranks(self._engine, app.state.traffic)))
        yield
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _register(self, router: str) -> None:
        self.rejection = await register_with_router(router, self._settings.cluster_secret, self._describe)
        self.app.state.traffic.draining = True


def serve(engine: Engine, text: ModelText, bound: socket.socket, settings: WorkerSettings) -> int:
    """Serve until the worker has drained, and return its exit code. Must run on the main thread."""
    url = network.http_url(settings.reachable_host, bound.getsockname()[1])
    worker = WorkerApp(engine, text, settings, url)
    log.info("serving at %s", url)
    sys.setswitchinterval(GIL_SLICE_SECONDS)
    http_server.run(worker.app, bound, settings.drain_seconds)
    if worker.rejection:
        raise StartupError(worker.rejection)
    # A worker that drained only because another DP rank stopped exits with 1, so that it is restarted.
    return 0 if worker.app.state.traffic.was_signalled else 1
