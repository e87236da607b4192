"""A library in place of NVIDIA's driver, which answers the two questions that boxsieve asks it."""

import subprocess

from boxsieve.tensorrt import driver


def install(monkeypatch, folder, *, status=0, version=13000):
    """With a `version` of None there is no driver."""
    library = folder / "libcuda.so"
    if version is not None:
        source = (
            f"int cuInit(int _) {{ return {status}; }} int cuDriverGetVersion(int *v) {{ *v = {version}; return 0; }}"
        )
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    monkeypatch.setattr(driver, "_LIBRARY", str(library))
