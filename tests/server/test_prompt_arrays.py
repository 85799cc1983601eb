"""A long prompt of token ids bypasses the JSON parser, and must still be read exactly as that parser would read it."""

import json
import random

from baton_protocol import token_ids
from tests.api.scripted import COMPLETIONS
from tests.text.folders import VOCAB_SIZE

IDS = random.Random(0).choices(range(VOCAB_SIZE), k=1500)
ARRAY = json.dumps(IDS)


def post(router, text, charset="utf-8"):
    headers = {"content-type": f"application/json; charset={charset}"}
    return router.http.post(COMPLETIONS, content=text.encode(charset), headers=headers)


def test_every_way_of_writing_the_ids_gives_the_engine_the_same_prompt(servers, tmp_path):
    router, worker = servers.scripted(tmp_path)
    body = {"metadata": {"prompt": [1, 2]}, "stop": 'é"prompt":[3]', "prompt": IDS, "max_tokens": 1}
    layouts = [{}, {"separators": (",", ":")}, {"indent": "\t"}]
    texts = [json.dumps(body, ensure_ascii=False, **layout).replace("\n", "\r\n") for layout in layouts]
    assert all(token_ids.split_prompt_array(text.encode())[0].tolist() == IDS for text in texts)
    texts += ["\ufeff" + texts[0], '{"prompt": [7], ' + texts[0][1:], json.dumps(body | {"prompt": [IDS]})]
    for text, charset in [*((text, "utf-8") for text in texts), (texts[0], "latin-1"), (texts[0], "utf-16")]:
        assert post(router, text, charset).status_code == 200
        assert worker.engine.jobs.pop().prompt.tolist() == IDS


def test_a_bad_array_gets_a_400(servers, tmp_path):
    router, worker = servers.scripted(tmp_path)
    ends = [",]", ",,1]", ", 01]", " 1]", "", ", -1]", ", 1.0]", ", 1e2]", ", true]", ', "1"]', ", [1]]"]
    ends += [f", {number}]" for number in (VOCAB_SIZE, 2**31, 2**32 + 1, 2**64 + 1)]
    for prompt in [*(ARRAY[:-1] + end for end in ends), f"[{' ' * 5000}]", json.dumps(IDS * 2)]:
        response = post(router, f'{{"prompt": {prompt}}}')
        assert response.status_code == 400, prompt[-30:]
        assert "prompt" in response.text or "not valid JSON" in response.text
    assert not worker.engine.jobs


def test_ids_are_split_from_a_damaged_body_only_if_the_json_module_reads_the_same():
    rng, splits = random.Random(0), 0
    for _ in range(2000):
        ids = [rng.randrange(10 ** rng.randint(1, 8)) for _ in range(450)]
        text = json.dumps({"n": 1, "prompt": ids, "user": "x"}, separators=rng.choice([(",", ":"), (", ", ": ")]))
        at = rng.choice([rng.randrange(len(text)), rng.randrange(20), len(text) - rng.randrange(20)])
        text = text[:at] + rng.choice(["", *' ,0-.e[]"\n\f', "123456789"]) + text[at + rng.randrange(3) :]
        found, rest = token_ids.split_prompt_array(text.encode())
        if found is not None:
            splits += 1
            assert json.loads(rest) | {"prompt": found.tolist()} == json.loads(text)
    assert splits > 200


def test_a_long_array_that_is_not_the_prompt_stays_in_the_body():
    for text in (
        f'{{"metadata": {{"prompt": {ARRAY}}}, "prompt": [2147483647]}}',
        f'{{"prompt": {ARRAY}, "prompt": [5]}}',
        f'{{"a\\"prompt": {ARRAY}}}',
    ):
        assert token_ids.split_prompt_array(text.encode()) == (None, text.encode())
