import pytest


@pytest.fixture(autouse=True)
def no_certificates(monkeypatch, tmp_path):
    """The scripted endpoints speak plain HTTP, and each new client would spend 0.1 s on reading certificates."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
