"""The router's routes."""

import time
from contextlib import aclosing
from typing import Any, TypeVar, get_args

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema

from baton_protocol.cluster import Role, WorkerInfo
from baton_protocol.errors import ApiError
from baton_protocol.handoff import HANDOFF_FIELDS
from baton_protocol.openai import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest, refusal
from baton_runtime import bodies, web
from baton_runtime.settings import RouterSettings, base_url
from baton_server.router.metrics import Metrics
from baton_server.router.pool import Pool
from baton_server.router.relay import Relay, Shared
from baton_server.router.routing import POLICIES
from baton_server.router.worker import LegError

SCHEMAS = (ChatRequest, CompletionRequest, TokenizeRequest, DetokenizeRequest)
STARTED = int(time.time())

R = TypeVar("R", ChatRequest, CompletionRequest, TokenizeRequest, DetokenizeRequest)
routes = APIRouter()


def _shared(request: Request) -> Shared:
    return request.app.state.shared


def _takes(schema: type) -> dict[str, Any]:
    """Bodies are read by `bodies.read_json`, so FastAPI has to be told their schemas."""
    reference = {"$ref": f"#/components/schemas/{schema.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": reference}}}}


def _check_model(pool: Pool, name: str | None) -> None:
    if name and pool.model and name != pool.model:
        message = f"The model {name[:200]!r} is not served here. The one that is: {pool.model!r}."
        raise ApiError(404, message, param="model", code="model_not_found")


async def _read(request: Request, schema: type[R]) -> tuple[dict[str, Any], R]:
    body = await bodies.read_json(request)
    for name in HANDOFF_FIELDS:
        if body.pop(name, None) is not None:
            raise refusal(name, "only routers send this field")
    parsed = bodies.validate(schema, body)
    _check_model(_shared(request).pool, parsed.model)
    return body, parsed


async def _generate(request: Request, body: dict[str, Any], parsed: ChatRequest | CompletionRequest) -> Response:
    answer = Relay(_shared(request), request.scope["path"], body, parsed).answer()
    if parsed.stream:
        return web.Stream(answer)

    async def whole() -> bytes:
        async with aclosing(answer):
            return b"".join([piece async for piece in answer])

    return Response(await web.while_connected(request.receive, whole()), media_type="application/json")


async def _ask_any_worker(request: Request, body: dict[str, Any]) -> Response:
    workers = _shared(request).pool.ready(*get_args(Role))
    for worker in sorted(workers, key=lambda worker: (worker.info.role == "decode", worker.load)):
        try:
            reply = await web.while_connected(request.receive, worker.call(request.scope["path"], body))
        except LegError:
            continue
        return Response(reply, media_type="application/json")
    raise ApiError(503, "No worker is ready.", code="no_worker")


def _model_card(pool: Pool) -> dict[str, Any]:
    if pool.model is None:
        raise ApiError(503, "No worker has joined yet.", code="no_worker")
    return {
        "id": pool.model,
        "object": "model",
        "created": STARTED,
        "owned_by": "baton",
        "max_model_len": pool.max_model_len,
    }


@routes.post(web.CHAT_PATH, openapi_extra=_takes(ChatRequest))
async def chat(request: Request) -> Response:
    """Answer a conversation, whole or as server-sent events."""
    return await _generate(request, *await _read(request, ChatRequest))


@routes.post(web.COMPLETIONS_PATH, openapi_extra=_takes(CompletionRequest))
async def complete(request: Request) -> Response:
    """Continue one prompt or several, given as text or as token ids."""
    return await _generate(request, *await _read(request, CompletionRequest))


@routes.post("/tokenize", openapi_extra=_takes(TokenizeRequest))
async def tokenize(request: Request) -> Response:
    body, _ = await _read(request, TokenizeRequest)
    return await _ask_any_worker(request, body)


@routes.post("/detokenize", openapi_extra=_takes(DetokenizeRequest))
async def detokenize(request: Request) -> Response:
    body, _ = await _read(request, DetokenizeRequest)
    return await _ask_any_worker(request, body)


@routes.get("/v1/models")
async def list_models(request: Request) -> Response:
    return web.json_response({"object": "list", "data": [_model_card(_shared(request).pool)]})


@routes.get("/v1/models/{model:path}")
async def get_model(request: Request, model: str) -> Response:
    _check_model(_shared(request).pool, model)
    return web.json_response(_model_card(_shared(request).pool))


@routes.get("/health")
async def health(request: Request) -> Response:
    """200 if a request can be served now, else 503."""
    if request.app.state.traffic.draining:
        raise ApiError(503, "The server is shutting down.", code="draining")
    if not _shared(request).pool.can_serve():
        raise ApiError(503, "The workers are not ready.", code="no_worker")
    return web.json_response({"status": "ok"})


@routes.get("/cluster_info")
async def cluster_info(request: Request) -> Response:
    """The workers and their caches as they are now, and the workers that are refused or cannot be reached."""
    return web.json_response(await _shared(request).pool.describe())


@routes.get("/metrics")
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    shared = _shared(request)
    shared.metrics.in_flight.set(shared.in_flight)
    for role in get_args(Role):
        shared.metrics.workers.labels(role).set(len(shared.pool.ready(role)))
    return Response(generate_latest(shared.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@routes.post("/workers", include_in_schema=False)
async def join(request: Request) -> Response:
    shared = _shared(request)
    web.check_bearer(request.headers, shared.settings.cluster_secret)
    info = bodies.validate(WorkerInfo, await bodies.read_json(request))
    try:
        info.url = base_url(info.url)
    except ValueError as error:
        raise refusal("url", str(error)) from None
    shared.pool.join(info)
    return web.json_response({})


def _describe_api(app: FastAPI, settings: RouterSettings) -> None:
    """FastAPI keeps the document that `openapi()` returns, so what is added to it is served."""
    _, schemas = models_json_schema(
        [(each, "validation") for each in SCHEMAS], ref_template="#/components/schemas/{model}"
    )
    components = app.openapi().setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas["$defs"])
    if settings.api_key:
        components["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        app.openapi()["security"] = [{"bearer": []}]


def create_router(settings: RouterSettings) -> FastAPI:
    pool = Pool(settings)
    public = ("/health", "/workers")  # workers join with the cluster secret, not the API key
    app = web.create_app(
        "Baton", chat, complete, key=settings.api_key, public=public, lifespan=lambda _: pool.running()
    )
    app.state.shared = Shared(settings, pool, POLICIES[settings.routing](), Metrics())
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
