"""How pages are kept and moved."""

from typing import Literal

from pydantic import Field

from baton_runtime.settings.base import Settings


class LeaseSettings(Settings):
    lease_seconds: float = Field(default=10, gt=0, description="how long pages wait for a decode worker to claim them")
    transport: Literal["auto", "mapped", "nixl"] = Field(
        default="auto", description="how pages come from another cache; auto maps on one host and uses NIXL between"
    )
