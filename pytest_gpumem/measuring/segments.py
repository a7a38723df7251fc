"""Why the allocator reserved what it did, in words."""

from pytest_gpumem.analysis.profile import Profile
from pytest_gpumem.analysis.reserving import replay
from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.measuring.blame import blame
from pytest_gpumem.measuring.measured import Segments
from pytest_gpumem.sizes import format_size
from pytest_gpumem.trace import MemoryLog


def explain_segments(profile: Profile, finder: SiteFinder) -> Segments | None:
    reserved, log = replay(profile, explain=True), profile.log
    if reserved is None:
        return None
    stacks = [log.stacks[event] if log.stacks else () for event, _ in reserved.segments]
    made = MemoryLog([size for _, size in reserved.segments], stacks=stacks)
    waste = reserved.waste
    expand = "" if log.settings.expandable else " Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    kinds = [
        (
            waste.streams,
            f"is free in other streams' caches: each of the {reserved.stream_count} streams has its own. "
            "Reuse one stream.",
        ),
        (waste.graph_pools, "is free in CUDA graphs' pools. Share one, with torch.cuda.graph(pool=...)."),
        (
            waste.fragmentation,
            f"is fragmentation: free blocks that were too small or in use in part.{expand}",
        ),
    ]
    # The lesser kinds are left out, since their remedies would not help.
    lines = [
        f"{format_size(size)} {text}" for size, text in sorted(kinds, reverse=True) if size * 10 > sum(waste)
    ]
    return Segments(blame(made, range(len(stacks)), finder), lines)
