"""The recording index and its client of the host's indexes, over loopback."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from devkit.index import PackageIndex
from r2e_release.network.index_client import host_upstream
from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.wheelhouse import wheel_store
from r2e_release.wheelhouse.recording_index import RecordingIndex


def test_many_tasks_cost_one_lookup_and_one_download(index, tmp_path):
    file = index.add_wheel("shared", "1.0")

    def install(_):
        with RecordingIndex(tmp_path) as recorder:
            assert file in requests.get(f"{recorder.url()}Shared/").text
            assert requests.get(f"{recorder.url()}shared/{file}").content == index.files[file]
        return [pin.file for pin in recorder.taken]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(install, range(16))) == [[file]] * 16
    assert index.requests == ["simple/shared", f"files/{file}"]


@pytest.mark.parametrize(
    ("python", "is_listed"),
    [(None, True), (">=3.6.2", True), ("<3.6.1", True), ("3.x", True), (">=3.7", False), ("!=3.6.*", False)],
)
def test_a_page_for_one_python_has_all_that_any_of_its_releases_could_take(
    index, tmp_path, python, is_listed
):
    file = index.add_wheel("shared", "1.0", python=python)
    with RecordingIndex(tmp_path) as recorder:
        recorder.list_only("3.6", "x86_64")
        assert (file in requests.get(f"{recorder.url()}shared/").text) == is_listed


def test_only_the_runs_own_address_is_served(index, tmp_path):
    index.add_wheel("shared", "1.0")
    with RecordingIndex(tmp_path) as recorder:
        server = recorder.url().rsplit("/", 2)[0]
        for url in (f"{server}/simple/shared/", f"{recorder.url()}shared/..%2F..%2Fx", f"{server}/"):
            assert requests.get(url).status_code == 404
    assert index.requests == []


def test_extra_indexes_and_folders_of_wheels_count(index, tmp_path, monkeypatch):
    first = index.add_wheel("lib", "1.0")
    (tmp_path / "lib-3.0.tar.gz").write_bytes(b"local")
    (tmp_path / "library-1.0.tar.gz").write_bytes(b"another project")
    with PackageIndex() as extra:
        second = extra.add_wheel("lib", "2.0")
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", extra.url)
        monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
        links = host_upstream().links("lib")

    assert sorted(links) == [first, second, "lib-3.0.tar.gz"]
    pin = wheel_store.download(tmp_path / "store", host_upstream(), links["lib-3.0.tar.gz"])
    assert (tmp_path / "store" / pin.path).read_bytes() == b"local"


@pytest.mark.parametrize("status", [403, 503])
def test_an_outage_is_raised_and_not_remembered(index, status):
    file = index.add_wheel("lib", "1.0")
    index.status = status
    with pytest.raises(InfrastructureError, match=str(status)) as caught:
        host_upstream().links("lib")
    assert "s3cret" not in str(caught.value)

    index.status = None
    assert list(host_upstream().links("lib")) == [file]
    assert host_upstream().links("absent") == {}


def test_a_download_with_the_wrong_hash_is_not_kept(index, tmp_path):
    file = index.add_wheel("lib", "1.0")
    link = dataclasses.replace(host_upstream().links("lib")[file], sha256="0" * 64)

    with pytest.raises(InfrastructureError, match="SHA-256"):
        wheel_store.download(tmp_path, host_upstream(), link)
    assert list(tmp_path.iterdir()) == []
