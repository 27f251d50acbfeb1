"""What a plan would mean for its own request, beside what an idle cluster would give it."""

from collections.abc import Mapping
from dataclasses import dataclass

from baton.router.plan import Candidate, RoutingRequest
from baton.router.worker_view import WorkerView
from baton.runtime.cards import WorkerId

# Behind a full queue, first tokens come some 10 to 25% later than planned.
_TTFT_ALLOWANCE = 1.2


@dataclass(frozen=True, slots=True)
class LatencyPrediction:
    num_queued: int  # Requests past the places of its busier worker, this one too.
    wait_ms: float  # The part of the time to first token that others cause.
    slowdown: float  # Of the first token or of the gaps between tokens, whichever is worse.
    idle_ms: float  # The whole request, alone.


def predict_latency(
    prompt: RoutingRequest, plan: Candidate, views: Mapping[WorkerId, WorkerView], reply_tokens: int
) -> LatencyPrediction:
    """The worker's other replies are taken to be as long as this one."""
    decode, computing = views[plan.decode], views[plan.prefill or plan.decode]
    card, timing = decode.card, decode.timing
    num_reply = min(prompt.max_tokens, reply_tokens)
    idle_ttft_ms = timing.prefill_ms(0, prompt.num_tokens)
    idle_gap_ms = timing.base_ms + timing.streams_ms(1, prompt.num_tokens + num_reply // 2)
    idle_ms = idle_ttft_ms + (num_reply - 1) * idle_gap_ms
    if not (decode.requests or computing.requests):
        return LatencyPrediction(0, 0.0, 1.0, idle_ms)

    num_streams = decode.streams + 1
    mean_tokens = (decode.stream_tokens + prompt.num_tokens) // num_streams + num_reply // 2
    pool_tokens = card.num_blocks * card.model.fingerprint.block_size
    num_running = min(num_streams, card.max_num_seqs, max(1, pool_tokens // mean_tokens))
    gap_ms = timing.base_ms + timing.streams_ms(num_running, num_running * mean_tokens)
    if not plan.prefill:  # Each reply that ends makes way for a prompt, which shares the steps.
        gap_ms += (num_running - 1) * max(0.0, plan.compute_ms - timing.base_ms) / num_reply

    num_ahead = num_streams - num_running
    num_queued = max(num_ahead, computing.requests + 1 - computing.card.max_num_seqs)
    if prompt.priority < 0:
        num_ahead = min(num_ahead, 1)
    place_ms = num_ahead / num_running * num_reply * gap_ms
    ttft_ms = max(plan.ttft_ms, place_ms + plan.compute_ms)
    gap_slowdown = gap_ms / idle_gap_ms if num_reply > 1 else 0.0
    slowdown = max(_TTFT_ALLOWANCE * ttft_ms / idle_ttft_ms, gap_slowdown)
    return LatencyPrediction(num_queued, ttft_ms - plan.compute_ms, slowdown, idle_ms)
