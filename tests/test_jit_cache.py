"""The disk cache of compiled kernels, across upgrades, damage and unusual installations."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import downslope as ds

PACKAGE_DIRECTORY = Path(ds.__file__).parent
IS_BUILT = "from downslope.linalg.kernels.readiness import _is_built; print(_is_built())"
FIT_LARGE_ARRAY = """
    import numpy as np, downslope as ds
    X = np.random.default_rng(0).normal(size=(40_000, 5))
    y = X.sum(axis=1) + np.cos(np.arange(len(X)))
    expected = np.linalg.lstsq(np.column_stack([X, np.ones(len(X))]), y)[0][:-1]
    np.testing.assert_allclose(ds.fit(X, y).coef, expected, rtol=1e-12)
"""
FIT_LASSO = """
    import numpy as np, downslope as ds
    x = np.tile([-1.0, 1.0], 50)
    np.testing.assert_allclose(ds.fit(x, 3 * x, l1=1.0).coef, [2.5])  # the soft threshold is l1 / 2
"""
LIMIT_FILE_SIZE = "    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
SAMPLE_MODULES = {
    "sample_constants.py": "OFFSET = 1",
    "sample_rules.py": "SCALE = 10\ndef scale_value(x): return SCALE * x",
    "sample_callee.py": """
from downslope.linalg.kernels.compiling import kernel
@kernel
def add_hundred(x): return x + 100
""",
    "sample_caller.py": """
from downslope import sample_rules
from downslope.linalg.kernels.compiling import inlined, kernel
from downslope.sample_callee import add_hundred
from downslope.sample_constants import OFFSET
scale_value = inlined(sample_rules.scale_value)
@kernel
def compute_value(x): return add_hundred(scale_value(x)) + OFFSET
""",
}
CALL_SAMPLE = """
    from downslope.sample_caller import compute_value
    print(compute_value(2), "hit" if compute_value.stats.cache_hits else "miss")
"""


def run_python(source, **environment):
    """Run `source` in a new interpreter, require exit status 0 and no warning, and return its standard output."""
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=180)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def copy_package(directory):
    return shutil.copytree(PACKAGE_DIRECTORY, directory / "downslope", ignore=shutil.ignore_patterns("__pycache__"))


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def sample_package(tmp_path, monkeypatch):
    """A copy of the package with small kernels that compile quickly, which new interpreters import."""
    package = copy_package(tmp_path)
    for name, source in SAMPLE_MODULES.items():
        (package / name).write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    return package


@pytest.fixture(scope="module")
def populated_cache(tmp_path_factory):
    cache_directory = tmp_path_factory.mktemp("numba_cache")
    source = FIT_LASSO + "    from downslope.linalg.kernels.readiness import build; build()"
    run_python(source, NUMBA_CACHE_DIR=cache_directory)
    return cache_directory


def test_changing_an_imported_kernel_module_invalidates_the_cache(sample_package):
    source = """
        import numpy as np
        from downslope.linalg.kernels.compiled import RUN, load_runs
        x, tile = np.ones((4, 4)), np.zeros((5, RUN))
        layout = np.array([[x.ctypes.data + 8 * index, 32, 8] for index in range(4)], np.intp)
        load_runs(layout, np.ones(4), np.empty(0), 0, 4, tile)
        print(tile[0, 0])
    """
    assert run_python(source) == "0.0"
    replace_text(sample_package / "linalg/kernels/turning.py", "builder.fsub(", "builder.fadd(")
    assert run_python(source) == "2.0"


def test_every_dependency_invalidates_the_cache_and_obsolete_entries_are_deleted(sample_package):
    cache_directory = sample_package / "__pycache__"
    cache_directory.mkdir()
    for name in ("sample_caller.compute_value-7.py315.nbi", "sample_caller.removed-0.nbc", "removed.kernel-0.nbc"):
        (cache_directory / name).touch()
    assert run_python(CALL_SAMPLE) == "121 miss"
    assert run_python(CALL_SAMPLE) == "121 hit"
    for name, old, new, expected in [
        ("sample_constants.py", "1", "2", 122),
        ("sample_rules.py", "10", "20", 142),
        ("sample_callee.py", "100", "200", 242),
    ]:
        replace_text(sample_package / name, old, new)
        assert run_python(CALL_SAMPLE) == f"{expected} miss"
    assert run_python("    import numba; numba.__version__ += '.post1'" + CALL_SAMPLE) == "242 miss"
    kernel_names = sorted(path.name.partition("-")[0] for path in cache_directory.iterdir())
    assert kernel_names == ["sample_callee.add_hundred", "sample_caller.compute_value"]


def test_a_process_that_outlives_an_upgrade_caches_nothing_for_the_new_version(sample_package):
    upgrade = """
    import pathlib, downslope.sample_caller
    path = pathlib.Path(downslope.sample_rules.__file__)
    path.write_text(path.read_text().replace("SCALE * x", "SCALE + x"))"""
    assert run_python(upgrade + CALL_SAMPLE) == "121 miss"
    assert run_python(CALL_SAMPLE) == "113 miss"


def test_entries_with_changed_bytes_are_replaced(sample_package):
    run_python(CALL_SAMPLE)
    for path in sample_package.rglob("*.nbc"):
        content = bytearray(path.read_bytes())
        content[500:564] = b"\xff" * 64
        path.write_bytes(content)
    assert [run_python(CALL_SAMPLE) for _ in range(2)] == ["121 miss", "121 hit"]


def test_cache_for_another_cpu_is_not_reported_as_built(populated_cache):
    assert run_python(IS_BUILT, NUMBA_CACHE_DIR=populated_cache) == "True"
    assert run_python(IS_BUILT, NUMBA_CACHE_DIR=populated_cache, NUMBA_CPU_NAME="generic") == "False"


def test_fit_ignores_a_truncated_cache_index(populated_cache, tmp_path):
    """The file names are the index, so every file is emptied."""
    cache_directory = shutil.copytree(populated_cache, tmp_path / "cache")
    for path in cache_directory.rglob("*.nb?"):
        path.write_bytes(b"")
    assert run_python(f"{FIT_LARGE_ARRAY}    {IS_BUILT}", NUMBA_CACHE_DIR=cache_directory) == "False"


def test_fit_succeeds_with_truncated_numba_cache(populated_cache, tmp_path):
    cache_directory = shutil.copytree(populated_cache, tmp_path / "cache")
    paths = list(cache_directory.rglob("active.*.nbc"))
    for path in paths:
        os.truncate(path, 100)
    run_python(FIT_LASSO, NUMBA_CACHE_DIR=cache_directory)
    assert min(path.stat().st_size for path in paths) > 100


@pytest.mark.skipif(sys.platform == "win32", reason="RLIMIT_FSIZE simulates a full disk")
def test_fit_succeeds_when_numba_cache_write_fails(tmp_path):
    run_python(LIMIT_FILE_SIZE + FIT_LASSO, NUMBA_CACHE_DIR=tmp_path, PYTHONDONTWRITEBYTECODE=1)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_fit_ignores_a_failed_cache_write(populated_cache, tmp_path):
    """A directory has the name of one entry, which can then be neither read nor replaced."""
    cache_directory = shutil.copytree(populated_cache, tmp_path / "cache")
    path = max(cache_directory.rglob("active.*.nbc"), key=os.path.getsize)
    path.unlink()
    path.mkdir()
    run_python(FIT_LASSO, NUMBA_CACHE_DIR=cache_directory)


def test_fit_runs_with_jit_disabled(populated_cache, tmp_path):
    cache_directory = shutil.copytree(populated_cache, tmp_path / "cache")
    for path in cache_directory.rglob("active.*.nbc"):
        path.unlink()
    check_setting = "    import numba; assert numba.config.DISABLE_JIT"
    run_python(FIT_LARGE_ARRAY + FIT_LASSO + check_setting, NUMBA_DISABLE_JIT=1, NUMBA_CACHE_DIR=cache_directory)


@pytest.mark.parametrize(("archive_name", "second_call"), [("package.zip", "121 hit"), ("package.pyz", "121 miss")])
def test_fit_runs_from_a_zip_archive(archive_name, second_call, sample_package, tmp_path_factory):
    """Numba chooses a cache directory only for archives named .zip."""
    directory = tmp_path_factory.mktemp("archive")
    archive = Path(shutil.make_archive(directory / "package", "zip", sample_package.parent))
    environment = {"PYTHONPATH": archive.rename(directory / archive_name), "XDG_CACHE_HOME": directory / "cache"}
    assert run_python(FIT_LARGE_ARRAY + CALL_SAMPLE, **environment) == "121 miss"
    assert run_python(CALL_SAMPLE, **environment) == second_call
