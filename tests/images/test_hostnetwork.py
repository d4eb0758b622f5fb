"""Which of the host's settings a build gets."""

import os

import pytest

from r2e_release.images.hostnetwork import host_network


@pytest.fixture(autouse=True)
def bare_host(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


def test_pips_file_and_variables_reach_pip_and_uv(tmp_path, monkeypatch):
    (tmp_path / "wheels").mkdir()
    text = f"[global]\r\nindex_url = https://a.invalid/simple\r\nfind-links =\r\n  {tmp_path}/wheels\r\n"
    (tmp_path / "pip.conf").write_text(text + "  /gone\r\ntarget = /elsewhere\r\n", encoding="utf-8-sig")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "https://b.invalid/simple")
    network = host_network(tmp_path / "out")
    assert network.env["PIP_INDEX_URL"] == network.env["UV_INDEX_URL"] == "https://a.invalid/simple"
    assert network.env["PIP_EXTRA_INDEX_URL"] == "https://b.invalid/simple"
    assert network.env["PIP_FIND_LINKS"] == f"file://{network.mounts[-1].target}"
    assert network.mounts[-1].source == tmp_path / "wheels" and "PIP_TARGET" not in network.env


def test_the_bundle_holds_the_sites_authority_and_no_key(tmp_path, monkeypatch):
    certificate = "-----BEGIN CERTIFICATE-----\nc2l0ZQ==\n-----END CERTIFICATE-----"
    (tmp_path / "site.pem").write_text(f"{certificate}\n-----BEGIN PRIVATE KEY-----\na2V5\n")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "site.pem"))
    network = host_network(tmp_path / "out")
    bundle = (tmp_path / "out" / os.path.basename(network.env["SSL_CERT_FILE"])).read_text()
    assert certificate in bundle and "PRIVATE KEY" not in bundle


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_proxy_is_scrubbed_in_each_spelling(tmp_path, monkeypatch, scheme):
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}me:p%40ssword@gate.site.invalid:3128")
    network = host_network(tmp_path)
    assert network.env["https_proxy"] == network.env["HTTPS_PROXY"] == os.environ["HTTPS_PROXY"]
    scrubbed = network.scrub(f"{os.environ['HTTPS_PROXY']} p@ssword host='gate.site.invalid' kept.invalid")
    assert scrubbed == f"{scheme}<site host> *** host='<site host>' kept.invalid"
