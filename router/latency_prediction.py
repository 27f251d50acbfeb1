"""Predicts a request's own latency under a plan, relative to an idle cluster, for admission."""

from collections.abc import Mapping
from dataclasses import dataclass

from baton.router.plan import Candidate, RoutingRequest
from baton.router.worker_view import WorkerView
from baton.runtime.cards import WorkerId

# Behind a full queue, the real TTFT is 10 to 25% longer than the predicted one.
_TTFT_ALLOWANCE = 1.2


@dataclass(frozen=True, slots=True)
class LatencyPrediction:
    num_queued: int  # Requests that wait for a batch slot on the busier worker, including this one.
    wait_ms: float  # The part of the TTFT that other requests cause.
    slowdown: float  # TTFT or ITL, whichever is worse, as a multiple of its idle value.
    idle_ms: float  # How long the whole request would take on an idle cluster.


def predict_latency(
    request: RoutingRequest,
    plan: Candidate,
    views: Mapping[WorkerId, WorkerView],
    reply_tokens: int,
) -> LatencyPrediction:
    """It assumes that the other replies on the worker are as long as this one."""
    decode, computing = views[plan.decode], views[plan.prefill or plan.decode]
    card, timing = decode.card, decode.timing
    num_output = min(request.max_tokens, reply_tokens)
    idle_ttft_ms = timing.prefill_ms(0, request.num_tokens)
    idle_itl_ms = timing.base_ms + timing.streams_ms(1, request.num_tokens + num_output // 2)
    idle_ms = idle_ttft_ms + (num_output - 1) * idle_itl_ms
    if not (decode.requests or computing.requests):
        return LatencyPrediction(0, 0.0, 1.0, idle_ms)

    num_streams = decode.streams + 1
    mean_tokens = (decode.stream_tokens + request.num_tokens) // num_streams + num_output // 2
    pool_tokens = card.num_blocks * card.model.fingerprint.block_size
    num_running = min(num_streams, card.max_num_seqs, max(1, pool_tokens // mean_tokens))
    itl_ms = timing.base_ms + timing.streams_ms(num_running, num_running * mean_tokens)
    if not plan.prefill:  # Each finished reply is replaced by a prompt, whose prefill adds ITL.
        itl_ms += (num_running - 1) * max(0.0, plan.compute_ms - timing.base_ms) / num_output

    num_ahead = num_streams - num_running
    num_queued = max(num_ahead, computing.requests + 1 - computing.card.max_num_seqs)
    if request.priority < 0:
        num_ahead = min(num_ahead, 1)
    slot_wait_ms = num_ahead / num_running * num_output * itl_ms
    ttft_ms = max(plan.ttft_ms, slot_wait_ms + plan.compute_ms)
    itl_slowdown = itl_ms / idle_itl_ms if num_output > 1 else 0.0
    slowdown = max(_TTFT_ALLOWANCE * ttft_ms / idle_ttft_ms, itl_slowdown)
    return LatencyPrediction(num_queued, ttft_ms - plan.compute_ms, slowdown, idle_ms)
