"""`baton serve`, with a prefill and a decode worker, on a GPU or else on the native kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.gpu.served import MODELS, TRANSPORT, ServedModel
from support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(500)]
BLOCK_SIZE = 16


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in MODELS]
)
def cluster(request, tmp_path_factory):
    model = ServedModel(tmp_path_factory.mktemp(request.param), request.param)
    with model.serve() as http:
        yield model, http


@pytest.fixture
def served(cluster):
    yield cluster
    print(cluster[0].process.log)  # For a failure to show.


def test_replies_from_transferred_kv_match_transformers(served, measured):
    model, http = served
    prompts = map(model.random_prompt, [40, 97, 200, 600])  # The last takes several steps.
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda prompt: model.complete(http, prompt, 32), prompts))
    for reply in replies:
        record, whole_blocks = reply.record, (len(reply.prompt) - 1) // BLOCK_SIZE
        assert reply.tokens == [max(top, key=top.get) for top in reply.logprobs]
        assert len(reply.tokens) == 32
        assert (record["transport"], record["fallback"]) == (TRANSPORT, None)
        assert record["tokens"]["transferred"] == whole_blocks * BLOCK_SIZE
    num_bytes = sum(reply.record["transferred_bytes"] for reply in replies)
    measured(f"{num_bytes} bytes of KV moved over {TRANSPORT}; {model.compare(replies)}")


def test_replies_with_accepted_proposals_match_transformers(served, measured):
    """A bias keeps each reply to its prompt's last tokens, and logprobs come before the bias.

    With one such token every proposal is right. With two, some are rolled back.
    """
    model, http = served

    def keeping_to(*allowed):
        prompt = model.random_prompt(50 + len(allowed)) + [*allowed] * 12
        reply = model.complete(http, prompt, 64, logit_bias=dict.fromkeys(allowed, 100))
        assert set(reply.tokens) <= set(allowed)
        return reply

    # A worker proposes only while its own timing says that it pays.
    right = wait_for(lambda: (reply := keeping_to(30)).record["tokens"]["accepted"] and reply)
    replies = [right, keeping_to(31, 32)]
    proposed, accepted = (
        sum(reply.record["tokens"][kind] for reply in replies) for kind in ("proposed", "accepted")
    )
    measured(f"{accepted} of {proposed} proposals were accepted; {model.compare(replies)}")
