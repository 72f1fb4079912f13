"""A cgroup's limit, as Linux shows it in files."""

import sys

import pytest

from tensorstore_fmt.runtime.headroom import has_room_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these limits")
GB = 10**9
VERSIONS = {
    "version 2": {
        "proc/self/cgroup": "0::/job/task",
        "sys/fs/cgroup/job/task/memory.max": "max",
        "sys/fs/cgroup/job/task/memory.current": 7 * GB,
        "sys/fs/cgroup/job/memory.max": 10 * GB,
        "sys/fs/cgroup/job/memory.current": 9 * GB,
        "sys/fs/cgroup/job/memory.stat": f"anon {7 * GB}\ninactive_file {2 * GB}\nactive_file 0",
    },
    "version 1, in a container": {
        "proc/self/cgroup": "5:cpu:/docker/a\n4:memory:/docker/a",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 10 * GB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 9 * GB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GB}",
    },
    "the machine": {"proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {3 * GB // 1024} kB"},
}


@pytest.mark.parametrize("version", VERSIONS)
def test_the_page_cache_counts_as_room_which_the_ranks_share(version, tmp_path, monkeypatch):
    for name, content in VERSIONS[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    assert has_room_for(2 * GB, tmp_path) and not has_room_for(3 * GB, tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert has_room_for(GB, tmp_path) and not has_room_for(2 * GB, tmp_path)
