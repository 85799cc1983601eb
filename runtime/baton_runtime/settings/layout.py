"""How many workers and ranks there are, and where."""

from typing import Self

from pydantic import Field, model_validator

from baton_protocol.cluster import Role
from baton_runtime.settings.base import Settings


class RankSettings(Settings):
    tensor_parallel_size: int = Field(default=1, ge=1, description="ranks in a worker")
    enable_expert_parallel: bool = Field(default=False, description="give each rank whole experts, not a slice of each")


class PlacementSettings(Settings):
    """Where one worker's ranks run."""

    gpus: list[int] = Field(default=[], description="each rank's GPU (default: 0, 1, ...)")
    workers_per_device: int = Field(default=1, ge=1, description="workers that share this device's memory")


class PoolSettings(RankSettings):
    """The workers of `baton serve`."""

    prefill: int | None = Field(default=None, ge=0, description="prefill workers (default: 1, or 0 with --colocated)")
    decode: int | None = Field(default=None, ge=0, description="decode workers (default: 1, or 0 with --colocated)")
    colocated: int = Field(default=0, ge=0, description="workers that take both legs of a request")
    prefill_tensor_parallel_size: int | None = Field(default=None, ge=1, description="ranks in a prefill worker")
    decode_tensor_parallel_size: int | None = Field(default=None, ge=1, description="ranks in a decode worker")

    @property
    def workers(self) -> list[tuple[Role, int]]:
        """Each worker's role and number of ranks."""
        usual = 0 if self.colocated else 1
        kinds: list[tuple[Role, int | None, int | None]] = [
            ("prefill", self.prefill, self.prefill_tensor_parallel_size),
            ("decode", self.decode, self.decode_tensor_parallel_size),
            ("both", self.colocated, None),
        ]
        return [
            (role, ranks or self.tensor_parallel_size)
            for role, count, ranks in kinds
            for _ in range(usual if count is None else count)
        ]

    @model_validator(mode="after")
    def _can_serve(self) -> Self:
        if not self.colocated and 0 in (self.prefill, self.decode):
            raise ValueError("--prefill and --decode must each be 1 or more, unless there is a --colocated worker")
        return self
