"""Reads a container's CPU quota from Linux's control groups, since OpenMP does not."""

from __future__ import annotations

import os
import sys


def _text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())  # a group's name is a file name, in any encoding
    except OSError:
        return ""


def _words(path: str) -> list[str]:
    return _text(path).split()


def cpu_quota(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int | None:
    """Returns the tightest quota on this process, rounded up to whole processors, or None."""
    if sys.platform != "linux":
        return None
    groups = {"/"}
    for line in _text(membership).split("\n"):
        _, controllers, group = (line.split(":", 2) + ["", ""])[:3]
        while set(controllers.split(",")) & {"", "cpu"} and group.strip("/"):
            groups.add(group)
            group = os.path.dirname(group)
    quotas = []
    for group in groups:
        version_1 = f"{root}/cpu{group}/cpu.cfs_"
        limit = _words(f"{root}{group}/cpu.max") or (
            _words(version_1 + "quota_us") + _words(version_1 + "period_us")
        )
        if len(limit) == 2 and limit[0].isdigit():
            quotas.append(-(-int(limit[0]) // int(limit[1])))
    return min(quotas, default=None)
