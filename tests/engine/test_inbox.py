"""The inbox and a real scheduler, with a mock cache connection whose replies come in a chosen order."""

from concurrent.futures import Future

from baton_workers.cache.messages import AwaitPreemptions, ClaimedLease
from baton_workers.engine.inbox import Inbox
from baton_workers.engine.messages import Submit
from tests.engine.simulation import SimDevice, SimWorker, expected, job


class PreemptingCache:
    """Grants each claim at once, and asks for the pages back before the caller has run on."""

    def __init__(self, worker):
        self._manager, self._owner = worker.device.manager, worker.name

    def ask(self, request):
        reply = Future()
        if isinstance(request, AwaitPreemptions):
            self._preemptions = reply
            return reply
        claimed = self._manager.claim_lease(self._owner, request.seq_id, request.ticket, request.prompt_hash)
        reply.set_result(ClaimedLease(claimed.pages, 0.0, claimed.request.priority_key))
        self._manager.preemptions.request((self._owner, request.seq_id))
        self._preemptions.set_result(self._manager.preemptions.take_unsent(self._owner))
        return reply


def test_a_preemption_that_follows_a_claim_at_once_frees_the_pages_and_changes_no_token():
    device, prompt, outputs = SimDevice(8), range(40), []
    prefill, decode = SimWorker("prefill", device), SimWorker("decode", device)
    prefill.submit(job(prompt, hand_off=True), outputs.append)
    prefill.run()
    [first] = outputs

    inbox = Inbox(decode.scheduler, PreemptingCache(decode), start_grammar=None)
    inbox.receive(Submit.of(0, [job(prompt, lease=first.lease, generated=[first.token])], "log id"))
    inbox.deliver(0)
    assert (device.pages_in_use, device.manager.preemptions.any_pending) == (0, False)

    decode.receivers[0] = outputs.append
    decode.run()
    assert [output.token for output in outputs] == expected(job(prompt))
