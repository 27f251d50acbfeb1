"""The GPU's time by kernel, and the share of time that it was idle, from torch's profiler."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.profiler import ProfilerActivity, profile

_NUM_SHOWN = 16
_BOILERPLATE = re.compile(r"void |at::native::|at::|c10::|std::|\(anonymous namespace\)::")


@dataclass(slots=True)
class KernelTimes:
    """Without a GPU it records torch's ops on the CPU, which only serves to check this code."""

    spans: list[tuple[int, int, str]] = field(default_factory=list)  # Start and end in ns, name.

    @contextmanager
    def recording(self) -> Iterator[None]:
        kind = "CUDA" if torch.cuda.is_available() else "CPU"
        with profile(activities=[getattr(ProfilerActivity, kind)]) as profiler:
            yield
        assert profiler.profiler
        # The profiler's own summary takes seconds to build.
        events = profiler.profiler.kineto_results.events()
        self.spans = sorted(
            (each.start_ns(), each.start_ns() + each.duration_ns(), each.name())
            for each in events
            if each.device_type().name == kind
        )

    def idle_share(self) -> float:
        """Between the first kernel's start and the last one's end."""
        idle_ns, first_ns = 0, self.spans[0][0]
        busy_until_ns = first_ns
        for start_ns, end_ns, _ in self.spans:
            idle_ns += max(start_ns - busy_until_ns, 0)
            busy_until_ns = max(busy_until_ns, end_ns)
        return idle_ns / max(busy_until_ns - first_ns, 1)

    def __str__(self) -> str:
        if not self.spans:
            return "the profiler saw no kernel"
        times_ns, calls = Counter[str](), Counter[str]()
        for start_ns, end_ns, name in self.spans:
            times_ns[name] += end_ns - start_ns
            calls[name] += 1
        total_ns = max(times_ns.total(), 1)
        lines = [
            f"{total_ns / 1e6:.2f} ms in {calls.total()} kernels, idle {self.idle_share():.1%}"
        ]
        lines += (
            f"  {ns / total_ns:6.1%} {ns / 1e6:8.2f} ms = {calls[name]:5} x "
            f"{ns / calls[name] / 1e3:7.1f} us  {_BOILERPLATE.sub('', name):.110}"
            for name, ns in times_ns.most_common(_NUM_SHOWN)
        )
        return "\n".join(lines)
