"""`@pytest.mark.ranks(2, 3)` runs a test in that many processes, each with its own `comm`."""

import inspect
import os

# Ranks outnumber the cores, and a forked process must inherit no thread pool.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import hypothesis
import pytest

from jobs import run_ranks

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes, timeout): run in that many processes")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("comm", marker.args, ids=lambda size: f"{size}ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    size = arguments.pop("comm")
    run_ranks(size, lambda comm: test(comm=comm, **arguments), **marker.kwargs)
    return True


@pytest.fixture
def torch():
    """Imported before the ranks are forked, so that the suite pays for it once."""
    return pytest.importorskip("torch")


@pytest.fixture(params=["numpy", "torch"])
def kind(request):
    if request.param == "torch":
        request.getfixturevalue("torch")
    return request.param
