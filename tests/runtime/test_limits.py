"""Thread and memory limits from the environment and from cgroups."""

import os
import threading

import numpy as np
import polars as pl
import pytest

from fitexpr.runtime import limits
from fitexpr.runtime.threads import get_thread_count, limit_to_one_thread, map_in_threads


@pytest.fixture(autouse=True)
def simulate_large_machine(tmp_path, monkeypatch):
    """Simulate 64 cores with an affinity of 48, and use `tmp_path` as the filesystem root."""
    monkeypatch.setattr(limits, "FILESYSTEM_ROOT", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(48)), raising=False)
    for name in ("FITEXPR_THREADS", "POLARS_MAX_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


def write_cgroup_files(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


CGROUP_V1 = "4:memory:/docker/a\n3:cpuset:/b\n2:cpu,cpuacct:/docker/a\n0::/"
V1_PERIOD = {"cpu/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 48),
        ("0::/", {"cpu.max": "max 100000"}, 48),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "125000 50000"}, 3),
        ("0::/", {"cpu.max": "6000000 100000"}, 48),
        ("0::/pod/a", {"pod/cpu.max": "400000 100000", "pod/a/cpu.max": "max 100000"}, 4),
        ("0::/pod/a", {"pod/cpu.max": "400000 100000", "pod/a/cpu.max": "300000 100000"}, 3),
        ("0::/pod/a", {"pod/b/cpu.max": "100000 100000"}, 48),
        (CGROUP_V1, {"cpu/cpu.cfs_quota_us": -1} | V1_PERIOD, 48),
        (CGROUP_V1, {"cpu/cpu.cfs_quota_us": 200_000} | V1_PERIOD, 2),
        (CGROUP_V1, {"cpu/docker/a/cpu.cfs_quota_us": 50, "cpu/docker/a/cpu.cfs_period_us": 10}, 5),
    ],
)
def test_cgroup_quota_limits_thread_count(tmp_path, membership, files, expected):
    write_cgroup_files(tmp_path, membership, files)
    assert get_thread_count() == expected


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"POLARS_MAX_THREADS": "3"}, 3),
        ({"OMP_NUM_THREADS": "4,2"}, 4),
        ({"POLARS_MAX_THREADS": "3", "OMP_NUM_THREADS": "2"}, 2),
        ({"POLARS_MAX_THREADS": "100"}, 8),
        ({"POLARS_MAX_THREADS": "0", "OMP_NUM_THREADS": "auto"}, 8),
        ({"FITEXPR_THREADS": "12", "OMP_NUM_THREADS": "1"}, 12),
    ],
)
def test_lowest_limit_applies_unless_fitexpr_threads_is_set(
    tmp_path, monkeypatch, environment, expected
):
    write_cgroup_files(tmp_path, "0::/", {"cpu.max": "800000 100000"})
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert get_thread_count() == expected


@pytest.mark.parametrize("setting", ["0", "two", ""])
def test_invalid_fitexpr_threads_raises(monkeypatch, setting):
    monkeypatch.setenv("FITEXPR_THREADS", setting)
    with pytest.raises(ValueError, match="FITEXPR_THREADS must be a whole number"):
        get_thread_count()


def test_nested_work_divides_thread_limit():
    assert map_in_threads(lambda _: get_thread_count(), range(5)) == [9] * 5
    assert get_thread_count() == 48
    with limit_to_one_thread():
        assert (
            map_in_threads(lambda _: threading.get_ident(), range(5)) == [threading.get_ident()] * 5
        )


def test_map_runs_serially_if_no_thread_can_start(monkeypatch):
    def raise_thread_limit_error(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", raise_thread_limit_error)
    assert map_in_threads(abs, [-1, -2, -3]) == [1, 2, 3]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/a", {"pod/memory.max": 100_000_000, "pod/a/memory.max": "max"}),
        (CGROUP_V1, {"memory/memory.limit_in_bytes": 100_000_000}),
    ],
)
def test_fit_above_cgroup_memory_limit_raises(tmp_path, membership, files):
    write_cgroup_files(tmp_path, membership, files)
    df = pl.DataFrame(np.ones((40_000, 101))).with_row_index("g")
    with pytest.raises(MemoryError, match=r"this process may use 0\.1 GB"):
        df.fit.ols(df.columns[1], df.columns[2:], by="g").coefficients()
