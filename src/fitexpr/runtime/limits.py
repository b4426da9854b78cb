"""The CPU and memory limits of this process, including those of its Linux cgroups.

No library covers these. psutil ignores cgroups. `joblib.cpu_count` reads only the top-level
cgroup, so it misses the quota of a systemd unit or any other nested group, and takes 87 µs a call
against 6 µs here. `polars.thread_pool_size` starts polars' threads, which a pandas program that
forks must not inherit.
"""

from __future__ import annotations

import os
from functools import cache
from math import ceil, inf
from pathlib import Path

FILESYSTEM_ROOT = Path("/")
THREAD_LIMIT_VARIABLES = ("POLARS_MAX_THREADS", "OMP_NUM_THREADS")


def get_usable_core_count() -> int:
    """Return `FITEXPR_THREADS` if it is set, and otherwise the lowest CPU limit of the process."""
    setting = os.environ.get("FITEXPR_THREADS")
    if setting is not None:
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"FITEXPR_THREADS must be a whole number, 1 or more, got {setting!r}")
        return int(setting)
    get_affinity = getattr(os, "sched_getaffinity", None)
    core_count = len(get_affinity(0)) if get_affinity else os.cpu_count() or 1
    limits = [core_count, _read_cgroup_quota_in_cores(FILESYSTEM_ROOT)]
    for variable in THREAD_LIMIT_VARIABLES:
        # OpenMP takes a list, with a value for each nesting level. Invalid values are ignored.
        limits.append(_parse_positive_int_or_inf(os.environ.get(variable, "").partition(",")[0]))
    return ceil(min(limits))


def get_memory_limit_bytes() -> float:
    """Return the lowest of the cgroup limits and the physical memory, or inf if none is known."""
    limits = [
        _parse_positive_int_or_inf(_read_text_or_empty(directory / file_name))
        for directory in _find_cgroup_directories(FILESYSTEM_ROOT, "memory")
        for file_name in ("memory.max", "memory.limit_in_bytes")
    ]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits, default=inf)


@cache
def _read_cgroup_quota_in_cores(root: Path) -> float:
    """Return the lowest cgroup CPU quota as a possibly fractional number of cores, or inf."""
    quotas = []
    for directory in _find_cgroup_directories(root, "cpu"):
        if v2_fields := _read_text_or_empty(directory / "cpu.max").split():
            quota, period = v2_fields
        else:
            quota = _read_text_or_empty(directory / "cpu.cfs_quota_us")
            period = _read_text_or_empty(directory / "cpu.cfs_period_us")
        if _parse_positive_int_or_inf(period) < inf:
            quotas.append(_parse_positive_int_or_inf(quota) / _parse_positive_int_or_inf(period))
    return min(quotas, default=inf)


def _find_cgroup_directories(root: Path, controller: str) -> list[Path]:
    """Return the directories of the process's cgroup for `controller`, and of its ancestors.

    Some may not exist: a container can see its cgroup mounted at the top of the hierarchy.
    """
    directories = []
    for line in _read_text_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2 lists none.
            mount_point = root / "sys/fs/cgroup" / (controller if controllers else "")
            cgroup = Path(path.lstrip("/"))
            directories += [mount_point / level for level in (cgroup, *cgroup.parents)]
    return directories


def _read_text_or_empty(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _parse_positive_int_or_inf(text: str) -> float:
    """Return the positive integer in `text`, or inf for anything else, such as "max" or "-1"."""
    return (int(text) or inf) if text.strip().isdecimal() else inf
