import os
import subprocess
import sys

import pytest

from boxsieve.core import cores

V1 = {"cpu/cpu.cfs_quota_us": "250000\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, [1.5]),
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000\n", "pod/cpu.max": "400000 100000\n"}, [4]),
        ("0::/pod/box", {"pod/box/cpu.max": "50000 100000\n", "other/cpu.max": "10000 100000\n"}, [0.5]),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/", V1, [2.5]),
        ("2:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, []),
        (None, {}, []),
    ],
)
def test_quotas_of_both_versions_of_control_groups(tmp_path, membership, files, expected):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cores.cpu_quotas(tmp_path)) == expected


@pytest.mark.parametrize(("quotas", "expected"), [([], 64), ([2.5, 8], 3), ([0.1], 1), ([100], 64)])
def test_the_smallest_of_affinity_and_quotas_counts(monkeypatch, quotas, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(cores, "cpu_quotas", lambda: quotas)
    assert cores.usable_cores() == expected


def test_a_pinned_process_has_one_core():
    program = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from boxsieve.core.cores import usable_cores; print(usable_cores())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"
