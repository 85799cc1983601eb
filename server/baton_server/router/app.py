"""The router's HTTP routes."""

import importlib.metadata
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager, closing, nullcontext, suppress
from functools import partial
from typing import Any, get_args

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.types import Receive, Scope, Send

from baton_protocol.cluster import Role, WorkerInfo
from baton_protocol.errors import ApiError, invalid_field
from baton_runtime import bodies, network, streaming, web
from baton_runtime.origins import OriginPolicy
from baton_runtime.prometheus import render_metrics
from baton_runtime.settings.base import base_url
from baton_runtime.settings.commands import RouterSettings
from baton_runtime.streaming import ChunkedJsonResponse
from baton_server.apis.endpoints import ENDPOINTS, error_body
from baton_server.router.admission import FileBudget, RequestLimiter, RequestReservation
from baton_server.router.body_parser import BodyParser
from baton_server.router.event_stream import EventStream
from baton_server.router.metrics import RouterMetrics
from baton_server.router.metrics_port import serve_metrics
from baton_server.router.parsed_request import ParsedRequest, tenant_of
from baton_server.router.pool import WorkerPool
from baton_server.router.relay import Chunks, Relay, RouterState
from baton_server.router.routing import POLICIES
from baton_server.router.worker import WorkerError

STARTED = int(time.time())

routes = APIRouter()


def _router(request: Request) -> RouterState:
    return request.app.state.router


def _check_model(pool: WorkerPool, name: str | None) -> None:
    if name and pool.names and name not in pool.names:
        message = f"The model {name[:200]!r} is not served here. The one that is: {' or '.join(map(repr, pool.names))}."
        raise ApiError(404, message, param="model", code="model_not_found")


async def _serve(request: Request) -> Response:
    """Handle any route in `ENDPOINTS`."""
    return _AdmittedRequest()


class _AdmittedRequest(Response):
    """Serves a request from inside the ASGI response call, so that it stays admitted until its last byte is sent."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with ExitStack() as stack:
            try:
                reservation = stack.enter_context(request.app.state.limiter.admit())
                parsed = await _read(request, reservation)
            except ApiError as error:
                if error.status == 429:
                    _router(request).metrics.requests.labels("refused").inc()
                raise
            response = await _respond(request, parsed)
            await response(scope, receive, send)


async def _read(request: Request, reservation: RequestReservation) -> ParsedRequest:
    state, router = request.app.state, _router(request)
    raw = await state.limiter.read_body(request, reservation)
    tenant = tenant_of(request.scope.get("auth"), router.settings)
    return await state.body_parser.parse(request, raw, tenant, router.pool.max_model_len)


async def _respond(request: Request, parsed: ParsedRequest) -> Response:
    router, endpoint = _router(request), ENDPOINTS[request.scope["path"]]
    _check_model(router.pool, parsed.model)
    writer = endpoint.writer(next(iter(router.pool.names), ""), router.pool.sampling_defaults, parsed.writer_context)
    if parsed.generation is None:
        work = _call_any_worker(router.pool, endpoint.worker_path, parsed.fields)
    else:
        output = Relay(router, endpoint.worker_path, parsed.fields, parsed.generation).output()
        if parsed.generation.stream:
            return EventStream(output, writer, router.settings.keep_alive_seconds)
        work = _collect(output)
    return ChunkedJsonResponse(writer.response_body(await streaming.while_connected(request.receive, work)))


async def _collect(output: Chunks) -> list[bytes]:
    async with aclosing(output):
        return [chunk async for chunk in output]


async def _call_any_worker(pool: WorkerPool, path: str, body: bytes) -> list[bytes]:
    """Send a tokenizer call to the least loaded worker. Decode workers come last, to protect their ITL."""
    workers = pool.ready(*get_args(Role))
    for worker in sorted(workers, key=lambda worker: (worker.info.role == "decode", worker.load)):
        with suppress(WorkerError):
            return [await worker.call(path, body)]
    raise ApiError(503, "No worker is ready.", code="no_worker")


def _model_objects(pool: WorkerPool) -> dict[str, dict[str, Any]]:
    if not pool.names:
        raise ApiError(503, "No worker has joined yet.", code="no_worker")
    fields = {"object": "model", "created": STARTED, "owned_by": "baton", "max_model_len": pool.max_model_len}
    return {name: {"id": name, **fields} for name in pool.names}


@routes.get("/v1/models")
async def list_models(request: Request) -> Response:
    return web.json_response({"object": "list", "data": list(_model_objects(_router(request).pool).values())})


@routes.get("/v1/models/{model:path}")
async def get_model(request: Request, model: str) -> Response:
    _check_model(_router(request).pool, model)
    return web.json_response(_model_objects(_router(request).pool)[model or _router(request).pool.names[0]])


@routes.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    """The tokenizer's special tokens and chat template."""
    (body,) = await _call_any_worker(_router(request).pool, "/tokenizer_info", b"{}")
    return Response(body, media_type="application/json")


@routes.get("/version")
async def version() -> Response:
    return web.json_response({"version": importlib.metadata.version("baton-serve")})


@routes.get("/live")
async def live() -> Response:
    """Return 200 while the router runs, even if it has no workers."""
    return web.json_response({"status": "ok"})


@routes.get("/health")
async def health(request: Request) -> Response:
    """Return 200 if a request can be served now, and 503 otherwise."""
    if request.app.state.traffic.draining:
        raise ApiError(503, "The server is shutting down.", code="draining")
    if not _router(request).pool.can_serve():
        raise ApiError(503, "The workers are not ready.", code="no_worker")
    return web.json_response({"status": "ok"})


@routes.get("/cluster_info")
async def cluster_info(request: Request) -> Response:
    """Poll and list the workers and their caches, including workers that are refused or unreachable."""
    return web.json_response(await _router(request).pool.describe())


@routes.get("/metrics")
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    return Response(_render_metrics(request.app), media_type=CONTENT_TYPE_LATEST)


def _render_metrics(app: FastAPI) -> bytes:
    router: RouterState = app.state.router
    router.metrics.in_flight.set(app.state.limiter.requests)
    router.metrics.body_bytes.set(app.state.limiter.body_bytes)
    by_age = sorted(router.pool.workers.values(), key=lambda worker: worker.reported_at)
    router.metrics.observe_pool([worker.report for worker in by_age if worker.report])
    for role in get_args(Role):
        router.metrics.workers.labels(role).set(len(router.pool.ready(role)))
    return render_metrics(router.metrics.registry, next(iter(router.pool.names), ""))


@routes.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request) -> Response:
    """Clear every prefix cache. The key for this route is the cluster secret. Running requests continue.

    Returns 503 if a cache could not be reset, for example while its worker restarts.
    """
    router = _router(request)
    web.check_key(request.headers, [router.settings.cluster_secret])
    await router.pool.reset_prefixes()
    router.policy.forget()
    return web.json_response({})


@routes.post("/workers", include_in_schema=False)
async def join(request: Request) -> Response:
    router = _router(request)
    web.check_key(request.headers, [router.settings.cluster_secret])
    info = bodies.validate(WorkerInfo, await bodies.read_json(request))
    try:
        info.url = base_url(info.url)
    except ValueError as error:
        raise invalid_field("url", str(error)) from None
    router.pool.join(info)
    return web.json_response({})


def _describe_api(app: FastAPI, settings: RouterSettings) -> None:
    """Register the `ENDPOINTS`. FastAPI does not parse their bodies, so their schemas are added to OpenAPI by hand."""
    for path, endpoint in ENDPOINTS.items():
        reference = {"$ref": f"#/components/schemas/{endpoint.schema.__name__}"}
        request_body = {"requestBody": {"required": True, "content": {"application/json": {"schema": reference}}}}
        app.post(path, summary=endpoint.summary, description=f"{endpoint.summary}.", openapi_extra=request_body)(_serve)
    _, schemas = models_json_schema(
        [(endpoint.schema, "validation") for endpoint in ENDPOINTS.values()],
        ref_template="#/components/schemas/{model}",
    )
    components = app.openapi().setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas["$defs"])
    if settings.api_key:
        components["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        app.openapi()["security"] = [{"bearer": []}]


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    with closing(app.state.body_parser):
        async with app.state.router.pool.running(), app.state.metrics_port:
            yield


def create_router(settings: RouterSettings, files: FileBudget) -> FastAPI:
    pool = WorkerPool(settings, files.idle_worker_connections)
    public = (*web.PROBE_PATHS, "/workers", "/reset_prefix_cache")  # the last two require the cluster secret
    app = web.create_app(
        "Baton",
        dict.fromkeys(ENDPOINTS, _serve),
        keys=settings.api_key,
        key_names=settings.key_names,
        public=public,
        origin_policy=OriginPolicy(
            settings.host, exempt=public, origins=settings.cors_origin, hosts=settings.allowed_host
        ),
        error_body=error_body,
        lifespan=_lifespan,
    )
    router_metrics = RouterMetrics(settings.key_names.values())
    app.state.router = RouterState(settings, pool, POLICIES[settings.routing](), router_metrics)
    app.state.limiter, app.state.body_parser = RequestLimiter(settings, files), BodyParser(settings.seed)
    app.state.metrics_port = (
        serve_metrics(network.bind(settings.host, settings.metrics_port), settings, partial(_render_metrics, app))
        if settings.metrics_port
        else nullcontext()
    )
    app.include_router(routes)
    if settings.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    _describe_api(app, settings)
    return app
