"""Why a file can't be read. `read_trace` puts the file's name in front of each message."""

from pytest_gpumem.errors import GpumemError


class BadTrace(GpumemError):
    """The message is a predicate: "is empty. Record it again."."""


class Damaged(BadTrace):
    def __init__(self, cause: object) -> None:
        super().__init__(f"is damaged: {str(cause)[:200].rstrip('.')}. Copy or record it again.")


class Truncated(BadTrace):
    def __init__(self, what: str) -> None:
        super().__init__(f"is truncated: its {what} ends early. Let the recorder finish, or copy it again.")


class PastLimit(BadTrace):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}, which is past the limit. If it is a real trace, record fewer steps.")


class Foreign(BadTrace):
    """Some other kind of file, which the search of a folder passes over."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"is not a trace: {cause}. Give a PyTorch profiler trace or allocator snapshot, "
            "a TensorFlow RunMetadata, timeline or xplane file, or a Paddle profiler trace."
        )
