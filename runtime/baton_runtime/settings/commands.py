"""The flags of each command."""

import secrets

from pydantic import Field

from baton_protocol.cluster import Role
from baton_runtime.settings.base import Key, PeerSettings, Port, Url
from baton_runtime.settings.cache import LeaseSettings
from baton_runtime.settings.gateway import GatewaySettings
from baton_runtime.settings.layout import PlacementSettings, PoolSettings
from baton_runtime.settings.model import ModelSettings


class CacheSettings(LeaseSettings, PeerSettings):
    """Start a cache, which owns the pages of the workers on one device."""

    port: Port = Field(default=8200, description="port to listen on")


class WorkerSettings(PlacementSettings, ModelSettings, PeerSettings):
    """Start a worker."""

    role: Role = Field(default="both", description="which legs of a request this worker takes")
    port: Port = Field(default=8100, description="port to listen on")
    cache: str | None = Field(default=None, description="HOST:PORT of this device's cache (default: start its own)")
    router: list[Url] = Field(default=[], description="URL of a router to join; may be repeated")


class RouterSettings(GatewaySettings):
    """Start a router."""

    worker: list[Url] = Field(default=[], description="URL of a worker; may be repeated. Workers can also join")


class ServeSettings(PoolSettings, GatewaySettings, ModelSettings):
    """Start a router, workers and their caches, and keep them running."""

    cluster_secret: Key = Field(
        default_factory=secrets.token_urlsafe, repr=False, description="shared by the parts (default: a random one)"
    )
