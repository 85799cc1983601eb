"""A lease as it travels in `encoded_opaque_state`."""

import base64
import hmac
from typing import NamedTuple

import orjson


class Ticket(NamedTuple):
    """Signed with the cluster secret, so that a cache never connects to an address that a stranger wrote."""

    address: str  # of the cache
    lease: str
    issued: float  # wall-clock time

    def seal(self, secret: str) -> str:
        body = base64.urlsafe_b64encode(orjson.dumps(list(self))).decode()
        return f"{body}.{_sign(body, secret)}"

    @classmethod
    def open(cls, text: str, secret: str) -> "Ticket | None":
        body, _, signature = text.partition(".")
        if text.isascii() and hmac.compare_digest(signature, _sign(body, secret)):
            return cls(*orjson.loads(base64.urlsafe_b64decode(body)))
        return None


def _sign(body: str, secret: str) -> str:
    return hmac.new(secret.encode(), body.encode(), "sha256").hexdigest()[:32]
