"""A real router and mock workers, each on its own thread of this process and on a real socket."""

import threading
from contextlib import ExitStack
from types import MappingProxyType

import pytest

from baton_runtime import connections, http_server, network
from baton_runtime.settings.commands import RouterSettings
from baton_server.router import pool
from baton_server.router.admission import FileBudget
from baton_server.router.app import create_router
from testkit.cluster import HOST, Service
from testkit.mock_worker import MockWorker
from tests.api.scripted import SECRET, ScriptedWorker
from tests.text import folders


class ServerThreads(ExitStack):
    headers = MappingProxyType({"authorization": f"Bearer {SECRET}"})

    def _serve(self, app, bound, **limits):
        bound.listen()
        thread = threading.Thread(target=http_server.run, args=(app, bound, 0), kwargs=limits, daemon=True)
        thread.start()

        def stop():
            app.state.traffic.draining = True
            thread.join()

        self.callback(stop)
        return stop

    def worker(self, role, port=0, secret=SECRET):
        port = port or self.enter_context(network.reserve(HOST))  # no other test gets it once the worker has stopped
        bound = network.bind(HOST, port)
        worker = MockWorker(role, network.http_url(HOST, port), secret)
        worker.port, worker.stop = port, self._serve(worker.app, bound)
        return worker

    def _router(self, urls, settings, max_connections=None):
        settings = RouterSettings(cluster_secret=SECRET, worker=urls, **settings)
        bound = network.bind(HOST, 0)
        router = Service(bound.getsockname()[1], *settings.api_key[:1])
        app = create_router(settings, FileBudget.of(connections.usable_files()))
        router.stop = self._serve(app, bound, client_timeout=settings.client_timeout, max_connections=max_connections)
        self.callback(router.http.close)
        return router

    def router(self, *workers, wait=True, max_connections=None, **settings):
        router = self._router([worker.info.url for worker in workers], settings, max_connections)
        return router.wait_ready(len(workers)) if wait and workers else router

    def _serve_scripted(self, worker):
        bound = network.bind(HOST, 0)
        worker.url = network.http_url(HOST, bound.getsockname()[1])
        self._serve(worker.app, bound)
        return worker

    def router_for(self, worker, **settings):
        """Serve a `ScriptedWorker` behind a router of its own."""
        return self._router([self._serve_scripted(worker).url], settings).wait_ready()

    def router_for_all(self, workers, ready):
        """Serve several `ScriptedWorker`s behind one router, and wait until `ready` of them have joined."""
        return self._router([self._serve_scripted(worker).url for worker in workers], {}).wait_ready(ready)

    def scripted(self, folder, **settings):
        """Start a real worker front end with a scripted engine. It uses GLM's reasoning and tool-call format."""
        worker = ScriptedWorker(folders.glm(folder))
        return self.router_for(worker, **settings), worker

    def scripted_pair(self, folder):
        folders.glm(folder)
        prefill, decode = (self._serve_scripted(ScriptedWorker(folder, role=role)) for role in ("prefill", "decode"))
        return self._router([prefill.url, decode.url], {}).wait_ready(), prefill, decode

    def pair(self, **settings):
        prefill, decode = self.worker("prefill"), self.worker("decode")
        return self.router(prefill, decode, **settings), prefill, decode


@pytest.fixture
def servers(monkeypatch):
    monkeypatch.setattr(pool, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(pool, "TICK_SECONDS", 0.05)
    with ServerThreads() as threads:
        yield threads
