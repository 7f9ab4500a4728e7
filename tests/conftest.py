import logging
import os
import re
import signal
import sys
import uuid

import pytest
from hypothesis import settings

from neuron_loader.io import s3
from tests.support.skipping import Inapplicable

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # moto logs each request
    # A shell's background job ignores SIGINT, and so would every command that its tests send Ctrl-C to.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--require-libraries", action="store_true", help="fail a test that skips for want of a library")
    parser.addoption("--quick", action="store_true", help="leave out the tests that are marked slow")


def pytest_ignore_collect(collection_path, config):
    """A module that is slow as a whole may import torch, so the quick run does not even import it."""
    is_module = config.getoption("quick") and collection_path.match("test_*.py")
    is_slow = is_module and re.search(
        r"^pytestmark = [^=]*?mark\.(slow|real_library)", collection_path.read_text(), re.M
    )
    return True if is_slow else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "environments" in item.fixturenames:
            item.add_marker("real_vllm")
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Only a test that a library's own release cannot take may still skip, and it says so with `Inapplicable`."""
    report = yield
    if report.skipped and item.config.getoption("require_libraries") and not call.excinfo.errisinstance(Inapplicable):
        report.outcome, report.longrepr = "failed", f"A required test was skipped: {call.excinfo.value}"
    return report


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """No test sees the user's cache or Neuron settings, or another test's."""
    for name in [name for name in os.environ if name.startswith("NEURON_") and not name.startswith("NEURON_LOADER_")]:
        monkeypatch.delenv(name)
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("NEURON_LOADER_CACHE", str(cache))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return cache


@pytest.fixture(autouse=True)
def no_lasting_double():
    """Forget any stand-in for a library that a test imported, or later tests would take that library for installed."""
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before:
        file = str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
        if re.search(r"/tests/doubles/\w+/(site|library)/", file):
            del sys.modules[name]


@pytest.fixture(scope="session")
def s3_endpoint():
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """The URL of a new bucket on a local server."""
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    name = uuid.uuid4().hex
    s3.client().create_bucket(Bucket=name)
    return f"s3://{name}"
