"""One log format for every part. A line written while a request is served carries that request's id."""

import logging
from contextvars import ContextVar

request_id: ContextVar[str] = ContextVar("request_id", default="")

_OUR_LOGGERS = ("__main__", "baton_runtime", "baton_server", "baton_workers", "baton_kernels")


def _add_request_id(record: logging.LogRecord) -> bool:
    current = request_id.get()
    record.request = f" [{current}]" if current else ""
    return True


def setup(part_name: str) -> None:
    """Log to standard error: our own lines from INFO up, and libraries' from WARNING up."""
    handler = logging.StreamHandler()
    handler.addFilter(_add_request_id)
    line = f"%(asctime)s %(levelname)s {part_name}[%(process)d]%(request)s %(message)s"
    logging.basicConfig(level=logging.WARNING, format=line, datefmt="%H:%M:%S", handlers=[handler], force=True)
    for name in _OUR_LOGGERS:
        logging.getLogger(name).setLevel(logging.INFO)
