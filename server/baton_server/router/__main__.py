"""`baton router`."""

import logging
import sys

from baton_runtime import flags, lifetime, logs, web
from baton_runtime.settings import RouterSettings
from baton_server.router.app import create_router


def main(argv: list[str]) -> None:
    settings = flags.parse(RouterSettings, argv, prog="baton router")
    logs.setup("router")
    lifetime.keep_freed_memory()
    bound = lifetime.bind(settings.host, settings.port)
    logging.getLogger(__name__).info("listening on %s", lifetime.http_url(settings.host, bound.getsockname()[1]))
    web.run(create_router(settings), bound, settings.drain_seconds)


if __name__ == "__main__":
    flags.run_main(lambda: main(sys.argv[1:]))
