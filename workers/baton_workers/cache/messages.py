"""What is said on a cache's socket.

A connection opens with a `Greeting`. Then each `Call` carries one request, whose class names the type of its answer.
"""

from typing import Any, Generic, TypeVar, get_args

from msgspec import Raw, Struct

from baton_workers.cache.memory import CacheHandle, Geometry
from baton_workers.cache.pools import Pages

R = TypeVar("R")


class Hold(Struct):
    """The pages of one sequence."""

    pages: Pages
    keys: list[str]  # of the leading blocks that are full and written
    stops: tuple[int, ...] = ()  # numbers of blocks after which a later prompt is likely to branch off


class Admission(Struct):
    pages: Pages
    cached_tokens: int  # that the pages hold already


class Adoption(Struct):
    pages: Pages
    issued: float  # when the lease was made, in wall-clock time


class Request(Struct, Generic[R], tag=True, array_like=True):
    """`hold` is always a number of the connection's owner's choosing."""

    @classmethod
    def answer_type(cls) -> Any:
        return get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]


class Join(Request[CacheHandle]):
    """A rank's first request. The first rank to send it decides the cache's geometry."""

    wanted: Geometry


class Admit(Request[Admission | None]):
    """Hold the pages of a new sequence. None if there is no room yet."""

    hold: int
    keys: list[str]  # of the blocks that may come from the prefix index
    tokens: int


class Grow(Request[list[Pages]]):
    """The new pages of each hold for one step, which must then run as asked. None at all if a pool is short."""

    wanted: list[tuple[int, int, int]]  # a hold, the tokens that it must cover, and those that the step surely settles


class Advance(Request[None]):
    """Publish the blocks that a step has filled, and let go of the pages that have left a tail."""

    hold: int
    tokens: int  # whose rows are final
    keys: list[str]  # of the blocks that have become full


class Release(Request[None]):
    hold: int


class MakeLease(Request[None]):
    hold: int
    name: str
    request_id: str
    digest: str


class Claim(Request[Adoption | None]):
    """Take over a ticket's pages, pulling them from another cache if need be. None means: compute them again."""

    hold: int
    ticket: str
    digest: str
    log_id: str = ""


class Forfeit(Request[None]):
    """End the lease that was made from this hold."""

    hold: int


class Revoke(Request[None]):
    request_id: str


class Renew(Request[None]):
    request_ids: set[str]


class Match(Request[int]):
    """How many of these blocks a new sequence could start after."""

    keys: list[str]


class Report(Request[dict[str, str | int]]):
    """The fields of a `CacheInfo`."""


class Describe(Request[CacheHandle]):
    """Another cache's first request."""


class Adopt(Request[Hold | None]):
    """Another cache takes over a lease here, to copy its pages."""

    hold: int
    lease: str
    digest: str


class NixlMetadata(Request[bytes]):
    pass


WorkerRequest = Join | Admit | Grow | Advance | Release | MakeLease | Claim | Forfeit | Revoke | Renew | Match | Report
PeerRequest = Describe | Adopt | NixlMetadata


class Greeting(Struct):
    secret: str
    owner: str  # whose pages are released when its last connection closes


class Call(Struct, array_like=True):
    number: int  # 0 wants no reply
    request: WorkerRequest | PeerRequest


class Reply(Struct, array_like=True):
    number: int  # 0 refuses the connection
    answer: Raw
    error: str | None = None
