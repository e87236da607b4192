"""The first compile, met by damaged files, forks, Ctrl-C and other processes. Each test is a real program."""

import ast
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numba
import pytest

import boxsieve
from boxsieve.cpu.compiler import engine_sources

PACKAGE = Path(boxsieve.__file__).parent
PRELUDE = f"""
import os, signal, sys, threading
sys.path.append({str(Path(__file__).parent)!r})
"""
KERNEL = "from gated_kernel import times, wait_for_the_compile\n"
PATIENCE = 120  # seconds until a program counts as hung


@pytest.fixture
def start(tmp_path):
    """Starts a program in a process group of its own, with an empty cache."""
    environment = os.environ | {"BOXSIEVE_CACHE_DIR": str(tmp_path / "cache")}
    with contextlib.ExitStack() as stack:

        def stop(group):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)

        def start(program, imports=KERNEL, flags=()):
            command = [sys.executable, *flags, "-c", PRELUDE + imports + textwrap.dedent(program)]
            pipe = subprocess.PIPE
            options = {"cwd": tmp_path, "env": environment, "stdout": pipe, "stderr": pipe, "text": True}
            process = stack.enter_context(subprocess.Popen(command, start_new_session=True, **options))
            stack.callback(stop, process.pid)
            return process

        yield start


def output(process):
    printed, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, errors
    return printed.split()


def compilers(folder):
    return list(map(int, (folder / "compilers").read_text().split())) if (folder / "compilers").exists() else []


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_damaged_machine_code_is_compiled_again_and_variants_stay_apart(start, tmp_path):
    program = "print(times(3)(7), times(5)(7), times(3)(8))"
    assert output(start(program)) == ["21", "35", "24"]
    cut, flipped = (tmp_path / "cache").glob("*.compiled")
    cut.write_bytes(cut.read_bytes()[:-100])
    code = bytearray(flipped.read_bytes())
    code[code.index(b"\x7fELF") + 70] ^= 1  # among the first instructions
    flipped.write_bytes(code)

    assert output(start(program)) == output(start(program)) == ["21", "35", "24"]
    assert len(compilers(tmp_path)) == 4


def test_processes_and_threads_that_start_together_compile_once(start, tmp_path):
    (tmp_path / "hold").touch()
    program = """
        from concurrent.futures import ThreadPoolExecutor
        print(*ThreadPoolExecutor(3).map(lambda value: times(3)(value), range(3)))
    """
    first = start(program)
    wait_until(lambda: compilers(tmp_path))
    others = [start(program) for _ in range(2)]
    assert all("waiting for another process" in each.stderr.readline() for each in others)
    (tmp_path / "hold").unlink()

    assert [output(each) for each in (first, *others)] == [["0", "3", "6"]] * 3
    assert len(compilers(tmp_path)) == 1


def test_normalisers_of_one_signature_that_compile_at_once_are_not_mixed_up(start):
    program = """
        import numpy as np
        from boxsieve.cpu.normalize import CpuNormalizer

        table, lines = np.float32([range(257)] * 3), np.float64([[1, 0]] * 3)
        pixels = np.arange(36, dtype=np.uint8).reshape(3, 3, 4)
        for channels_last in {}:
            image = np.empty((3, 3, 3), np.float32)
            CpuNormalizer(table, lines, channels_last, False).paint(pixels, 0, 0, image)
            print(np.array_equal(image if channels_last else np.moveaxis(image, 0, 2), pixels[..., :3]))
    """
    together = [start(program.format([channels_last]), imports="") for channels_last in (False, True)]
    assert list(map(output, together)) == [["True"], ["True"]]
    assert output(start(program.format([False, True]), imports="")) == ["True", "True"]


def test_a_child_that_is_forked_during_the_compile_gets_its_result(start, tmp_path):
    (tmp_path / "hold").touch()
    program = """
        threading.Thread(target=times, args=(3,)).start()
        wait_for_the_compile()
        if not (child := os.fork()):
            os.remove("hold")
            os._exit(times(3)(7))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), times(3)(8))
    """
    assert output(start(program)) == ["21", "24"]
    assert len(compilers(tmp_path)) == 1


def test_children_that_are_forked_during_the_first_call_and_the_pools_work_get_their_results(start):
    boxsieve.nms([[0.0, 0, 1, 1]], [1.0], 0.5)  # the programs find the engine in the package's cache
    program = """
        import time, numpy as np, boxsieve
        from boxsieve.cpu.engine import CPU_ENGINE

        CPU_ENGINE.threads, calls, children = 2, [], []
        arrays = np.tile(np.float32([0, 0, 1, 1]), (2, 8000, 1)), np.ones((2, 8000, 1), np.float32)
        count = lambda: int(boxsieve.efficient_nms(*arrays).num_detections.sum())

        def keep_calling():
            while True:
                calls.append(count())

        threading.Thread(target=keep_calling, daemon=True).start()
        for moment in ("numba", "numba.np.arraymath"):  # while Numba is imported, and while it loads the engine
            while moment not in sys.modules:
                time.sleep(0.001)
            children.append(os.fork() or os._exit(count()))
        while len(children) < 12:
            if calls:
                children.append(os.fork() or os._exit(count()))
        print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children), flush=True)
        os._exit(0)
    """
    assert output(start(program, imports="")) == ["2"] * 12


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["as a notebook does", "as a terminal does"])
def test_ctrl_c_stops_the_compile_and_the_next_call_works(start, tmp_path, send):
    (tmp_path / "hold").touch()
    process = start("""
        try:
            times(3)
        except KeyboardInterrupt:
            print("stopped", file=sys.stderr, flush=True)
        print(times(3)(7))
    """)
    wait_until(lambda: compilers(tmp_path))
    send(process.pid, signal.SIGINT)

    wait_until(lambda: len(compilers(tmp_path)) == 2)  # the first compile would last for ever
    assert process.stderr.readline() == "stopped\n" and has_ended(compilers(tmp_path)[0])
    (tmp_path / "hold").unlink()
    assert output(process) == ["21"]


def test_ctrl_c_also_ends_a_compile_that_another_thread_waits_for(start, tmp_path):
    (tmp_path / "hold").touch()
    process = start("thread = threading.Thread(target=times, args=(3,)); thread.start(); signal.pause()")
    wait_until(lambda: compilers(tmp_path))
    os.killpg(process.pid, signal.SIGINT)

    assert "was stopped: Interrupt" in process.communicate(timeout=PATIENCE)[1]


@pytest.mark.parametrize("module", ["numba.core.typing", "numba.np.arraymath"], ids=["importing", "loading"])
def test_ctrl_c_while_numba_sets_itself_up_leaves_it_whole(start, module):
    boxsieve.nms([[0.0, 0, 1, 1]], [1.0], 0.5)
    program = f"""
        import boxsieve

        class Interrupter:
            def find_spec(name, *_):
                if name == {module!r}:
                    Interrupter.find_spec = lambda *_: None
                    signal.raise_signal(signal.SIGINT)

        sys.meta_path.insert(0, Interrupter)
        try:
            boxsieve.nms([[0.0, 0, 1, 1]], [1.0], 0.5)
        except KeyboardInterrupt:
            print("stopped")
        print(boxsieve.nms([[0.0, 0, 1, 1]], [1.0], 0.5))
    """
    assert output(start(program, imports="")) == ["stopped", "[0]"]


def test_a_killed_process_leaves_no_compile_and_no_lock(start, tmp_path):
    (tmp_path / "hold").touch()
    process = start("times(3)")
    wait_until(lambda: compilers(tmp_path))
    process.kill()

    wait_until(lambda: has_ended(compilers(tmp_path)[0]))
    (tmp_path / "hold").unlink()
    assert output(start("print(times(3)(7))")) == ["21"]


@pytest.mark.parametrize("executable", ["/bin/false", "/nonexistent/python", "./python"])
def test_a_program_that_cannot_start_python_compiles_by_itself(start, tmp_path, executable):
    (tmp_path / "python").symlink_to("/bin/true")
    process = start(f"sys.executable = {executable!r}; print(times(3)(7))")

    assert (output(process)[-1], compilers(tmp_path)) == ("21", [process.pid])


def test_a_frozen_program_is_not_started_again_whatever_its_name(start, tmp_path):
    process = start("sys.frozen = True; print(times(3)(7))")

    assert (output(process)[-1], compilers(tmp_path)) == ("21", [process.pid])


@pytest.mark.parametrize("flag", ["-I", "-E"])
def test_the_child_ignores_the_environment_that_its_parent_ignores(start, tmp_path, flag):
    (tmp_path / "sitecustomize.py").write_text("open('was_run', 'w').close()")
    process = start("os.environ['PYTHONPATH'] = os.getcwd(); print(times(3)(7))", flags=[flag])

    assert output(process) == ["21"] and compilers(tmp_path) != [process.pid]
    assert not (tmp_path / "was_run").exists()


def test_a_program_that_ignores_the_end_of_its_children_gets_their_code(start, tmp_path):
    process = start("signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(times(3)(7))")

    assert output(process) == ["21"] and compilers(tmp_path) != [process.pid]


def test_a_program_that_runs_through_an_upgrade_saves_no_old_code_as_the_new(start, tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "site" / "boxsieve", ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "cpu" / "release.py").write_text(
        "from boxsieve.cpu.compiler import cached_on_disk\n"
        "def number():\n"
        "    def kernel(): return 1\n"
        "    return cached_on_disk(kernel, 'int64()')()\n"
    )
    imports = "sys.path.insert(0, os.path.abspath('site')); from boxsieve.cpu import release\n"
    upgrade = """
        from pathlib import Path
        source = Path(release.__file__)
        source.write_text(source.read_text().replace("return 1", "return 20"))
        print(release.number())
    """
    assert output(start(upgrade, imports)) == ["1"]
    assert output(start("print(release.number())", imports)) == ["20"]


def test_an_error_in_the_source_is_raised_as_numba_words_it(start):
    assert "TypingError" in start("times(None)").communicate(timeout=PATIENCE)[1]


def test_the_key_covers_every_file_that_compiled_code_imports():
    compiled = [text for path in PACKAGE.glob("cpu/*.py") if "boxsieve.cpu.compiler" in (text := path.read_text())]
    imported = re.findall(r"^from boxsieve\.(\S+) import", "".join(compiled), re.MULTILINE)

    assert "core.table" in imported
    assert {PACKAGE / f"{name.replace('.', '/')}.py" for name in imported} <= set(engine_sources())


def numba_names(path):
    """Yield each dotted name that a file imports from Numba or llvmlite, or reaches through `numba.`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + each.name for each in node.names if (prefix + each.name).startswith(("numba", "llvm")))
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "numba":
            yield f"numba.{node.attr}"


def test_one_file_uses_numbas_internals():
    public = {"numba", "numba.types", "numba.njit", "numba.from_dtype", *(f"numba.{x}" for x in numba.types.__all__)}
    options = ("_nrt", "no_cpython_wrapper", "no_cfunc_wrapper")
    users = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if not public.issuperset(numba_names(path)) or any(option in path.read_text() for option in options)
    }
    assert users == {"cpu/intrinsics.py"}
