"""Logs and traces."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from baton_runtime.settings.base import Settings, Url

Level = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lambda given: str(given).lower())]


class TelemetrySettings(Settings):
    log_level: Level = Field(default="info", description="the least that Baton logs")
    log_format: Literal["text", "json"] = Field(default="text", description="json writes an object on each line")
    otlp_traces_endpoint: Url | None = Field(
        default=None, description="where traces go, such as http://host:4318/v1/traces; needs the `otel` extra"
    )
