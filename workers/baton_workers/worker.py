"""`baton worker`: an engine on one thread, and its OpenAI server on another."""

import gc
import logging
import os
import secrets
import sys
import threading
import time

from baton_runtime import flags, lifetime, logs
from baton_runtime.settings import CacheSettings, WorkerSettings

log = logging.getLogger(__name__)

GIL_SLICE_SECONDS = 0.0005  # the longest that HTTP work keeps the engine's thread waiting
# Workers share a laptop's cores. With OpenMP's default, a thread that waits spins away the time slice of the thread
# that it waits for, and everything runs many times slower. This many spins still bridge the gap between two products.
OPENMP_SPINS = 5000


def start_own_cache(settings: WorkerSettings) -> WorkerSettings:
    """Returns the settings with `cache` filled in."""
    with lifetime.bind(settings.host, 0) as reserved:
        port = reserved.getsockname()[1]
    shared = settings.model_dump(include=set(CacheSettings.model_fields))
    lifetime.spawn("baton_workers.cache", CacheSettings(**shared | {"port": port}))
    return settings.model_copy(update={"cache": f"{lifetime.local_host(settings.host)}:{port}"})


def main() -> None:
    given = flags.parse(WorkerSettings, prog="baton worker")
    logs.setup(given.role)
    os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPINS))
    # Imported only now: torch takes seconds, and a bad flag should not.
    from baton_workers.api.app import serve
    from baton_workers.engine import ranks, startup
    from baton_workers.engine.loop import ModelLoop
    from baton_workers.models.loading import checkpoint

    ranks.use_device(given, 0)
    folder = checkpoint.fetch(given.model, weights=given.load_format != "dummy")
    settings = given if given.cache else start_own_cache(given)
    owner = secrets.token_hex(8)
    followers = ranks.start_followers(settings, folder, owner)
    runner, cache, sizes, fingerprint = startup.build(settings, folder, 0, owner)
    leader = ranks.Leader(runner, followers)
    engine = ModelLoop(leader, cache, sizes, fingerprint, settings.max_queued, settings.stuck_seconds)
    log.info("%d pages, contexts of up to %d tokens, %d tokens a step", sizes.pages, sizes.context, sizes.tokens)
    log.info("%s", "; ".join(f"{operation}: {backend}" for operation, backend in runner.backends.items()))

    def run_engine() -> None:
        try:
            ranks.use_device(settings, 0)
            engine.run()
        except BaseException:
            log.exception("a step failed")
            startup.die("the engine cannot go on")

    gc.freeze()  # or a full collection would walk torch's objects in the middle of a step
    sys.setswitchinterval(GIL_SLICE_SECONDS)
    threading.Thread(target=run_engine, name="engine", daemon=True).start()
    serve(engine, folder, settings)
    if not given.cache:  # it goes when we go, so let decode workers finish pulling from it
        deadline = time.monotonic() + settings.lease_seconds
        while cache.call("info")["pages_in_use"] and time.monotonic() < deadline:
            time.sleep(0.05)
    os._exit(0)  # the interpreter's shutdown would race the engine's thread


if __name__ == "__main__":
    flags.run_main(main)
