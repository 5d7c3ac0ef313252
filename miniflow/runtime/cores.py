"""How many threads the CPU's kernels use, unless the program chooses."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

# For each version of cgroups: its controller, and the files that give a quota and its period.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def default_thread_count(root: Path = Path("/")) -> int:
    """OMP_NUM_THREADS, or else the cores that affinity and the cgroups' quotas leave us."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdigit() and int(asked) > 0:
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quotas, in cores. A scheduler or systemd may set one on our cgroup or any parent."""
    groups = _own_groups(root)
    for controller, files in _QUOTA_FILES.items():
        group = Path(groups.get(controller, ""))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controller / level
            with contextlib.suppress(OSError, ValueError):  # no such cgroup, or a quota of "max"
                quota, period = map(int, " ".join((folder / x).read_text() for x in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _own_groups(root: Path) -> dict[str, str]:
    """This process's cgroup, by controller."""
    groups: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            groups.update(dict.fromkeys(controllers.split(","), path.lstrip("/")))
    return groups
