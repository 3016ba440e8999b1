"""Control-group trees, each with a process's membership and the cores that its quota comes to."""

CASES = [
    ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n"}, None),
    ("0::/a/b\n", {"a/b/cpu.max": "800000 100000\n", "a/cpu.max": "250000 100000\n"}, 3),
    ("0::/not/visible\n", {"cpu.max": "10000 100000\n"}, 1),
    ("3:cpu,cpuacct:/a\n0::/\n", {"cpu/a/cpu.cfs_quota_us": "200000\n", "cpu/a/cpu.cfs_period_us": "100000\n"}, 2),
    ("3:cpuset:/a\n", {"cpu/a/cpu.cfs_quota_us": "200000\n", "cpu/a/cpu.cfs_period_us": "100000\n"}, None),
    ("1:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ("", {}, None),
]


def mount(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
