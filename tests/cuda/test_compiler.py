"""The kernels compile for real GPUs."""

import functools
import re
import shutil
import struct
import subprocess

import pytest

from boxsieve.core.errors import BoxsieveError
from boxsieve.cuda import compiler, schedule
from boxsieve.cuda.compiler import KERNELS, Compiled, cached_cubin, compile_kernels

compiled = functools.cache(compile_kernels)
architectures = pytest.mark.parametrize("architecture", [75, 90])


@pytest.mark.parametrize("architecture", [75, 90, 120])
def test_nvrtc_compiles_every_kernel_without_spills(architecture):
    log = compiled(architecture).log
    pattern = r"properties for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
    local_bytes = {name: sum(map(int, sizes)) for name, *sizes in re.findall(pattern, log)}
    assert set(re.findall(r"entry function '(\w+)'", log)) == set(schedule.KERNEL_NAMES) <= set(local_bytes)
    assert not {name: size for name, size in local_bytes.items() if size}
    assert "warning" not in log


@architectures
def test_the_code_rounds_every_step_and_keeps_denormals(architecture):
    instructions = set(re.findall(r"\s([a-z0-9]+(?:\.\w+)*\.f32)\s", compiled(architecture).ptx.decode()))
    assert {"mul.rn.f32", "add.rn.f32", "div.rn.f32", "sqrt.rn.f32"} <= instructions
    assert not [name for name in instructions if re.search(r"fma|mad|ftz|approx|div\.full|^(add|sub|mul)\.f32", name)]


@architectures
def test_the_cubin_is_a_whole_elf_file(architecture):
    cubin = compiled(architecture).cubin
    headers_at, sections_at, _, _, header_size, headers, section_size, sections = struct.unpack_from(
        "QQIHHHHH", cubin, 32
    )
    assert cubin.startswith(b"\x7fELF")
    assert len(cubin) >= max(headers_at + header_size * headers, sections_at + section_size * sections)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
@pytest.mark.parametrize("source", sorted(KERNELS.glob("*.cu")), ids=lambda path: path.name)
def test_each_file_compiles_alone_with_nvcc(source, tmp_path):
    options = [*compiler.OPTIONS, "-arch=sm_90", "--Werror=all-warnings", "--ptx"]
    subprocess.run(["nvcc", *options, source, "-o", tmp_path / "kernel.ptx"], check=True)


def test_an_architecture_that_nvrtc_lacks_is_named(cache_folders):
    with pytest.raises(BoxsieveError, match="sm_20"):
        cached_cubin(20)


@pytest.fixture
def compiles(monkeypatch, cache_folders):
    """Records each compile, in place of running it."""
    asked = []
    monkeypatch.setattr(compiler, "run_in_child", lambda function: None)
    monkeypatch.setattr(compiler, "compile_kernels", lambda sm: asked.append(sm) or Compiled(b"%d" % sm, b"", ""))
    return asked


def test_the_cache_compiles_once_per_architecture_and_source(compiles, monkeypatch, tmp_path):
    assert [cached_cubin(architecture) for architecture in (75, 90, 75)] == [b"75", b"90", b"75"]
    monkeypatch.setattr(compiler, "KERNELS", shutil.copytree(KERNELS, tmp_path / "kernels"))
    cached_cubin(75)
    assert compiles == [75, 90]
    (tmp_path / "kernels" / "block.cuh").write_text("// changed")
    cached_cubin(75)
    assert compiles == [75, 90, 75]


def test_a_child_process_compiles_so_that_ctrl_c_need_not_wait_for_nvrtc(cache_folders, monkeypatch):
    monkeypatch.setattr(compiler, "compile_kernels", None)

    assert cached_cubin(90) == compiled(90).cubin


def test_a_damaged_cubin_is_compiled_again(compiles, cache_folders):
    cached_cubin(90)
    (file,) = cache_folders.package.glob("sm_90-*")
    file.write_bytes(file.read_bytes()[:-1])

    assert ([cached_cubin(90), cached_cubin(90)], compiles) == ([b"90", b"90"], [90, 90])
