"""Says who is doing a piece of work, where no lock can: in S3, or on a disk that has none."""

import os
import socket


def this_process() -> str:
    return f"{socket.gethostname()} {os.getpid()}"


def has_ended(owner: str) -> bool:
    """Whether that process is known to be gone. Of another host's we know nothing."""
    host, _, pid = owner.rpartition(" ")
    return host == socket.gethostname() and os.path.exists("/proc/self") and not os.path.exists(f"/proc/{pid}")
