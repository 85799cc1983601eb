"""Workers that join, leave and are refused."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit.client import error_of, non_streaming, stream, text_of
from testkit.cluster import wait_until
from testkit.mock_worker import expected_text


def join(servers, router, worker):
    return router.http.post("/workers", json=worker.info.model_dump(), headers=servers.headers)


def test_workers_join_and_one_that_left_is_forgotten(servers):
    router, prefill, decode = servers.router(worker_timeout=1), servers.worker("prefill"), servers.worker("decode")
    assert join(servers, router, prefill).status_code == 200
    assert len(router.workers()) == 1
    assert not router.healthy()
    join(servers, router, decode)
    assert text_of(non_streaming(router.wait_ready(), prompt="x", seed=1)) == expected_text(1, 8)
    decode.stop()
    assert [worker["role"] for worker in router.info()["workers"]] == ["prefill"]
    wait_until(lambda: not router.info()["unreachable"], "the worker to be forgotten")


def test_the_newest_report_is_used_for_a_shared_cache(servers):
    router, prefill, decode = servers.pair()
    decode.silent = True
    cache = decode.info.cache.model_copy(update={"pages_total": 8, "pages_in_use": 2})
    prefill.info = prefill.info.model_copy(update={"cache": cache})
    wait_until(lambda: router.metric("baton:kv_cache_usage_perc", role="decode") == 0.25, "the usage", seconds=8)
    decode.silent = False


def test_a_joining_worker_that_differs_is_told_how(servers):
    router, *_ = servers.pair()
    odd = servers.worker("decode")
    odd.info.fingerprint = {"layout": "unquantized"}
    assert "layout is unquantized, not fp8" in error_of(join(servers, router, odd), 409)["message"]
    for _ in range(4):
        non_streaming(router, prompt="x")
    assert not odd.received
    odd.stop()
    (refused,) = router.info()["refused"]
    assert refused["url"] == odd.info.url
    assert "layout is unquantized, not fp8" in refused["reason"]


def test_named_workers_are_refused_with_the_reason_until_they_agree(servers):
    good, renamed, wrong_secret = (
        servers.worker("both"),
        servers.worker("both"),
        servers.worker("both", secret="another"),
    )
    renamed.silent, model, renamed.info.model = True, good.info.model, "other"
    router = servers.router(good, renamed, wrong_secret, wait=False)
    wait_until(router.healthy, "the first worker")
    renamed.silent = False
    reasons = {entry["url"]: entry["reason"] for entry in router.info()["refused"]}
    assert "served model name is other" in reasons[renamed.info.url]
    assert "secret" in reasons[wrong_secret.info.url]
    renamed.info.model = model
    assert len(router.workers()) == 2


def test_cluster_info_is_fresh_and_lists_a_shared_cache_once(servers):
    router, prefill, decode = servers.pair()
    assert len(router.info()["caches"]) == 2
    decode.info.cache = prefill.info.cache
    prefill.info.cache.leases, decode.info.running = 3, 5
    info = router.info()
    assert [cache["leases"] for cache in info["caches"]] == [3]
    assert [(worker["role"], worker["running"]) for worker in info["workers"]] == [("prefill", 0), ("decode", 5)]


def test_prefill_is_skipped_when_a_decode_worker_has_the_prompt_cached(servers):
    router, prefill, decode = servers.pair()
    body = {"prompt": "A long prompt. " * 200, "seed": 1}
    non_streaming(router, **body)
    # The router wrongly expects a prefix hit, so the decode worker responds with 409.
    assert text_of(stream(router, **body)) == expected_text(1, 8)
    assert (len(prefill.received), len(decode.received)) == (2, 3)
    decode.has_prompts_cached = True
    decode.faults.append(("break", 3))
    assert text_of(stream(router, **body)) == expected_text(1, 8)
    assert len(prefill.received) == 2
    assert router.metric("baton:prefill_skipped_total") == 1
    non_streaming(router, **body, cache_salt="another tenant")
    assert len(prefill.received) == 3


def test_a_request_does_not_skip_prefill_again_on_a_worker_that_has_failed_it(servers):
    prefill, *decoders = [servers.worker(role) for role in ("prefill", "decode", "decode")]
    router, body = servers.router(prefill, *decoders), {"prompt": "A long prompt. " * 200, "seed": 1}
    non_streaming(router, **body)
    (broken,) = (decoder for decoder in decoders if decoder.received)
    broken.has_prompts_cached = True
    broken.faults += [("error", 0)] * 10
    assert text_of(non_streaming(router, **body)) == expected_text(1, 8)
    assert len(broken.faults) == 9


def test_a_stream_does_not_resume_on_a_worker_with_a_shorter_context_that_joined_later(servers):
    first, second, short = [servers.worker("both") for _ in range(3)]
    router = servers.router(first, short, second, routing="round-robin")
    first.faults.append(("hang", 3))
    with ThreadPoolExecutor() as threads:
        events = threads.submit(stream, router, prompt="Hello", seed=1)
        wait_until(lambda: first.bytes_streamed, "the stream to begin")
        short.info.max_model_len, second.info.running = 5, 60
        wait_until(lambda: router.http.get("/v1/models").json()["data"][0]["max_model_len"] == 5, "the next poll")
        first.stop()
        assert text_of(events.result()) == expected_text(1, 8)
    assert not short.received
    assert second.received[0][1]["disaggregated_params"]["max_model_len"] == 4096


@pytest.mark.parametrize("restarts", [True, False])
def test_a_stream_waits_for_a_worker_with_its_context_length_before_it_takes_a_shorter_one(servers, restarts):
    first, short = servers.worker("both"), servers.worker("both")
    router = servers.router(first, short, routing="round-robin", retry_seconds=100 if restarts else 0.5)
    first.faults.append(("hang", 3))
    with ThreadPoolExecutor() as threads:
        events = threads.submit(stream, router, prompt="Hello", seed=1)
        wait_until(lambda: first.bytes_streamed, "the stream to begin")
        short.info.max_model_len = 5
        wait_until(lambda: router.http.get("/v1/models").json()["data"][0]["max_model_len"] == 5, "the next poll")
        first.stop()
        wait_until(lambda: router.metric("baton:retries_total"), "the router to notice")
        resumer = servers.worker("both", first.port) if restarts else short
        assert text_of(events.result()) == expected_text(1, 8)
    assert (len(resumer.received), len(short.received)) == (1, 0 if restarts else 1)


def counting_resets(worker):
    worker.resets = []
    worker.app.post("/reset_prefix_cache")(lambda: worker.resets.append(len(worker.received)))
    return worker


def reset(servers, router):
    return router.http.post("/reset_prefix_cache", headers=servers.headers)


def test_a_reset_is_not_confirmed_while_a_caches_only_worker_restarts(servers):
    prefill, decode = (counting_resets(servers.worker(role)) for role in ("prefill", "decode"))
    router = servers.router(prefill, decode)
    assert (reset(servers, router).status_code, prefill.resets, decode.resets) == (200, [0], [0])
    decode.stop()
    assert len(router.workers()) == 1
    assert decode.info.url in error_of(reset(servers, router), 503)["message"]


def test_a_reset_is_not_confirmed_before_a_named_worker_has_reported(servers):
    ready, loading = counting_resets(servers.worker("both")), servers.worker("both")
    loading.stop()
    router = servers.router(ready, loading, wait=False).wait_ready()
    assert loading.info.url in error_of(reset(servers, router), 503)["message"]


def test_a_restarting_workers_cache_is_reset_through_another_worker_on_it(servers):
    prefill, decode = counting_resets(servers.worker("prefill")), servers.worker("decode")
    decode.info.cache = prefill.info.cache
    router = servers.router(prefill, decode)
    decode.stop()
    assert (reset(servers, router).status_code, prefill.resets) == (200, [0])


def test_a_cache_that_was_away_during_a_reset_is_reset_before_it_serves(servers):
    router, worker = servers.router(), servers.worker("both")
    assert reset(servers, router).status_code == 200
    join(servers, router, worker)
    assert not router.workers()  # it has no route for a reset yet
    counting_resets(worker)
    non_streaming(router.wait_ready(), prompt="x")
    assert set(worker.resets) == {0}


def test_a_pool_moves_to_a_new_version_once_it_cannot_serve_the_old_one_and_does_not_move_back(servers):
    prefill, decode, spare = servers.worker("prefill"), servers.worker("decode"), servers.worker("decode")
    router = servers.router(prefill, decode, spare)

    def restart_on_the_new_version(worker):
        worker.info.fingerprint = worker.info.fingerprint | {"model": "new"}
        router.info()
        return {each["url"] for each in router.workers()}

    assert restart_on_the_new_version(spare) == {prefill.info.url, decode.info.url}
    restart_on_the_new_version(decode)
    assert {each["url"] for each in router.workers()} == {decode.info.url, spare.info.url}
    assert "model is None, not new" in error_of(join(servers, router, prefill), 409)["message"]
    assert len(restart_on_the_new_version(prefill)) == 3
    assert text_of(non_streaming(router, prompt="x", seed=1)) == expected_text(1, 8)
