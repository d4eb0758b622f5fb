"""Whose fault a failure is, where that needs no sandbox. No name is really looked up."""

import contextlib
import socket
from types import SimpleNamespace

import pytest
import urllib3

from r2e_release.images.bases.base_store import resolve_base
from r2e_release.images.build import blame
from r2e_release.images.build.add_url import download
from r2e_release.images.image_options import ImageOptions
from r2e_release.images.recipe import Download
from r2e_release.images.rootfs.copier import CopyRules
from r2e_release.images.rootfs.paths import FileProblem
from r2e_release.images.tools.workbench import Workbench
from r2e_release.network.host_settings import host_network
from r2e_release.runtime.base.errors import InfrastructureError, TaskError
from r2e_release.runtime.model.sandbox_spec import ExecResult
from r2e_release.secrets.mask import scrub


@pytest.fixture(autouse=True)
def quiet_host(monkeypatch):
    """It has no proxy, and its package index answers."""
    for name in ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setattr(urllib3.util.retry, "time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setattr(blame, "network_works", lambda: True)


def resolving(monkeypatch, known):
    def look_up(host, *_, **__):
        host.encode("idna")
        if host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return []

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


@pytest.mark.parametrize(
    ("reference", "known", "mirrors", "error"),
    [
        ("python:3.11", [], {}, InfrastructureError),
        ("gone.invalid/a", [], {}, InfrastructureError),
        ("gone.invalid/a", ["docker.io"], {}, TaskError),
        ("gone.invalid/a", ["docker.io"], {"gone.invalid": "mirror.invalid"}, InfrastructureError),
        ("empty..invalid/a", [], {}, TaskError),
    ],
)
def test_a_registry_is_gone_only_where_public_names_resolve(
    monkeypatch, tmp_path, reference, known, mirrors, error
):
    resolving(monkeypatch, known)
    with pytest.raises(error):
        resolve_base(reference, "x86_64", ImageOptions(registry_mirrors=mirrors))


def test_a_download_from_an_impossible_name_is_the_tasks_fault(monkeypatch, tmp_path):
    resolving(monkeypatch, [])
    with pytest.raises(FileProblem, match="cannot reach"):
        download(Download("http://empty..invalid/a", CopyRules("/")), tmp_path)


def test_a_proxy_that_wants_a_login_is_no_verdict(serve, tmp_path):
    with pytest.raises(InfrastructureError, match="proxy"):
        download(Download(f"{serve(lambda _: (407, {}, b''))}/a", CopyRules("/")), tmp_path)


def test_a_package_that_a_busy_source_hid_is_not_recorded_as_unknown(tmp_path):
    def fetch(report, complaints):
        sandbox = SimpleNamespace(exec=lambda *_, **__: ExecResult(0, report, complaints))
        site = SimpleNamespace(
            temporary=lambda: contextlib.nullcontext(tmp_path),
            start=lambda _: contextlib.nullcontext(sandbox),
        )
        root = SimpleNamespace(open=lambda: tmp_path)
        return Workbench(root, {}, "x86_64", tmp_path, site).run("fetch-debs.sh", online=True)

    unknown, busy = b"not added: apt package jq", b"W: Failed to fetch InRelease  503  Service Unavailable"
    assert fetch(unknown, b"E: Unable to locate package jq") == unknown.decode()
    assert fetch(b"apt packages, not installed: jq 1.6", busy)
    with pytest.raises(InfrastructureError, match="503"):
        fetch(unknown, busy)


def test_pips_own_proxy_reaches_a_build_and_no_log(monkeypatch, tmp_path):
    monkeypatch.setenv("PIP_PROXY", "me:hunter22@gate.site.invalid:3128")
    network = host_network(tmp_path)
    assert network.env["PIP_PROXY"] == "http://me:hunter22@gate.site.invalid:3128"
    assert scrub(network.addresses, network.env["PIP_PROXY"]) == "http://<site host>"
