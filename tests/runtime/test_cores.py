"""The default number of threads, on made-up machines with 64 cores."""

import os

import pytest

from miniflow.runtime.cores import default_thread_count

V1_QUOTA, V1_PERIOD = "cpu.cfs_quota_us", "cpu.cfs_period_us"
MACHINES = {
    "no cgroups": (None, {}, 64),
    "no quota": ("0::/a/b", {"a/b/cpu.max": "max 100"}, 64),
    "container": ("0::/", {"cpu.max": "250 100"}, 3),
    "own group": ("0::/a/b", {"a/b/cpu.max": "400 100", "a/c/cpu.max": "100 100"}, 4),
    "a parent's is lower": ("0::/a/b", {"a/b/cpu.max": "800 100", "a/cpu.max": "200 100"}, 2),
    "more than the cores": ("0::/a", {"a/cpu.max": "9900 100"}, 64),
    "version 1": (
        "5:cpuset:/x\n4:cpu,cpuacct:/a:b\n0::/y",
        {f"cpu/a:b/{V1_QUOTA}": "500", f"cpu/a:b/{V1_PERIOD}": "100"}
        | {f"cpu/{V1_QUOTA}": "-1", f"cpu/{V1_PERIOD}": "100"},
        5,
    ),
    "a container that sees the host's path": (
        "4:cpu:/docker/a",
        {f"cpu/{V1_QUOTA}": "50", f"cpu/{V1_PERIOD}": "100"},
        1,
    ),
}


@pytest.mark.skipif(os.name == "nt", reason="a folder's name cannot hold a colon")
@pytest.mark.parametrize(("groups", "files", "expected"), MACHINES.values(), ids=MACHINES)
def test_the_lowest_quota_counts(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert default_thread_count(tmp_path) == expected
