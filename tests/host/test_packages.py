import sys

import pytest

from neuron_loader.host.packages import (
    PackageState,
    installed_version,
    package_state,
    release,
)
from tests.host.trees import install, write


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path / "site/.keep").parent)
    return tmp_path / "site"


def test_an_installed_package_is_found_without_being_imported(site):
    install(site, "some-library", "1.2.3", source="raise SystemExit")
    assert installed_version("some-library") == "1.2.3"
    assert "some_library" not in sys.modules


def test_an_absent_package_and_a_mere_folder_of_its_name(site):
    (site / "some_library").mkdir()
    assert package_state("some-library") == PackageState("some-library", "absent")


def test_a_placeholder_has_no_version(site):
    install(site, "some-library", "1.0", description="WRONG PACKAGE. Install it from elsewhere.")
    assert package_state("some-library") == PackageState("some-library", "placeholder", "1.0")
    assert installed_version("some-library") is None


@pytest.mark.parametrize("file", ["__init__.py", "version.py", "_version.py", "version/__init__.py"])
def test_a_source_tree_hides_the_installed_copy(site, tmp_path, monkeypatch, file):
    install(site, "some-library", "0.1", description="WRONG PACKAGE")
    write(tmp_path / "src/some_library/__init__.py")
    write(tmp_path / "src/some_library" / file, "__version__ = version = '0.13.x'\n")
    monkeypatch.syspath_prepend(tmp_path / "src")
    assert installed_version("some-library") == "0.13.x"


def test_a_source_tree_that_states_no_version(site):
    write(site / "some_library/__init__.py")
    assert installed_version("some-library") == "0"


@pytest.mark.parametrize(
    ("version", "numbers"),
    [("0.13.x", (0, 13)), ("0.6.6.post1+neuron215", (0, 6, 6)), ("dev", ())],
)
def test_release(version, numbers):
    assert release(version) == numbers
