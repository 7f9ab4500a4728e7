"""These tests need the real transformers-neuronx on the import path. They run it over the CPU double."""

import importlib.util
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest

from neuron_loader.host.packages import installed_version, release
from tests.doubles import tnx as double


def require(*modules):
    for module in modules:
        if not importlib.util.find_spec(module.partition(".")[0]):
            pytest.skip(f"the CPU double needs {module}")


@pytest.fixture(scope="session")
def tnx_release():
    version = installed_version("transformers-neuronx")
    if version is None:
        pytest.skip("transformers-neuronx cannot be imported; it is on AWS's index, not PyPI")
    require("torch", "transformers", "google.protobuf")
    return release(version)[:2]


def enter_double():
    sys.path.insert(0, str(double.SITE))
    warnings.simplefilter("ignore")


def call_with(environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    return function(*arguments)


@pytest.fixture(scope="session")
def worker(tnx_release):
    """One other process, so that the double's packages are imported once and never into pytest's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), enter_double) as pool:
        yield pool


@pytest.fixture
def on_double(worker):
    """Calls a function in the worker, with this test's environment."""

    def call(function, *arguments, device="keep"):
        if device == "run":
            require("jax")
        return worker.submit(call_with, {**os.environ, **double.environment(device)}, function, arguments).result()

    return call
