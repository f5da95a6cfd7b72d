"""How much of the host's memory and cores a worker may use."""

import math
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
USABLE = 0.9  # the rest is for the router and the system


def free_bytes(share: float) -> int:
    """Its share of the machine or container, less what it holds, and no more than is free now.

    Workers start side by side, so what is free now cannot be what they divide.
    """
    memory = psutil.virtual_memory()
    limits = [int(words[0]) for words in _limits("memory", "memory.max", "memory.limit_in_bytes")]
    limit = min([memory.total, *limits])
    held = psutil.Process().memory_info().rss
    return max(0, min(int(limit * USABLE * share) - held, memory.available))


def threads(cores: int, share: float) -> int:
    """One for each core, within its share of a container's quota: throttling stalls them all."""
    quotas = _limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    allowed = [math.floor(share * int(quota) / int(period)) for quota, period in quotas]
    return max(1, min([cores, *allowed]))


def _limits(controller: str, *names: str) -> list[list[str]]:
    """The words in those files, for this process's control group and each above it with a limit.

    A group has the files of only one version.
    """
    folders = []
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, group = CGROUPS / (controllers and controller), Path(name.lstrip("/"))
            folders += [root / each for each in (group, *group.parents)]
    groups = ([folder / name for name in names] for folder in folders)
    texts = (" ".join(file.read_text() for file in files if file.exists()) for files in groups)
    return [text.split() for text in texts if text[:1].isdigit()]
