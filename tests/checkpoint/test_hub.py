"""Downloads of pretrained weights, from a mock hub on the loopback interface."""

import errno
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from undersea import InputError
from undersea.cli import main
from undersea.model_zoo.hub import download_weights

WEIGHTS = safetensors.numpy.save({"weight": np.arange(64, dtype=np.float32)})


class MockHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        self.send_response(self.server.statuses[self.command])
        for name, value in {"Content-Length": len(WEIGHTS), **self.server.headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(WEIGHTS if self.server.statuses["GET"] == 200 else b" " * len(WEIGHTS))

    def log_message(self, *_):
        pass


def set_endpoint(monkeypatch, endpoint):
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.paths, server.statuses = [], {"HEAD": 200, "GET": 200}
    server.headers = {"X-Repo-Commit": "0" * 40, "ETag": '"abc"'}
    set_endpoint(monkeypatch, f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def get_error_message(name="timm/vit"):
    with pytest.raises(InputError, match=f"cannot get {name} from http") as caught:
        download_weights(name)
    return str(caught.value)


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_download_limits_and_restores_huge_timeout(hub, monkeypatch, setting):
    monkeypatch.setattr(constants, setting, 1_500_000_000)
    assert download_weights("timm/vit").read_bytes() == WEIGHTS
    assert getattr(constants, setting) == 1_500_000_000


def test_cached_weights_need_no_request(hub):
    path = download_weights("timm/vit")
    hub.paths.clear()
    assert (download_weights("timm/vit"), hub.paths) == (path, [])


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize(
    ("status", "expected"),
    [(401, "token"), (403, "denied"), (404, "no such"), (429, "rate limit"), (503, "unavailable")],
)
def test_download_reports_http_status(hub, method, status, expected):
    hub.statuses[method] = status
    message = get_error_message()
    assert f"HTTP {status}" in message
    assert expected in message
    assert "internet" not in message


def test_download_reports_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "Unset HF_HUB_OFFLINE" in get_error_message()
    assert hub.paths == []


def test_download_reports_full_disk(hub, monkeypatch, tmp_path):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("huggingface_hub.file_download.http_get", raise_disk_full)
    assert f"the disk of {tmp_path / 'cache'} is full" in get_error_message()


def test_download_reports_unusable_cache(hub, tmp_path):
    (tmp_path / "cache").write_text("a file, not a directory")
    assert f"the cache {tmp_path / 'cache'} is unusable" in get_error_message()


def test_damaged_cached_file_is_reported_and_replaceable(hub):
    path = download_weights("timm/vit").resolve()
    path.write_bytes(WEIGHTS[:-8])
    with pytest.raises(InputError, match=f"damaged .* delete {path}"):
        download_weights("timm/vit")
    path.unlink()
    assert download_weights("timm/vit").read_bytes() == WEIGHTS


def test_download_reports_rejected_connection(hub):
    hub.shutdown()
    hub.server_close()
    assert "no connection" in get_error_message()


def test_download_reports_tls_failure(hub, monkeypatch):
    set_endpoint(monkeypatch, f"https://127.0.0.1:{hub.server_port}")
    monkeypatch.setattr(MockHubHandler, "handle", lambda self: self.wfile.write(b"not TLS" * 9))
    assert "TLS failed" in get_error_message()


def test_download_reports_login_portal(hub):
    hub.headers.clear()
    assert "the response is not a hub's" in get_error_message()


def test_download_reports_invalid_name(hub):
    assert "not a valid model name" in get_error_message("timm/a/b")


def test_download_command_caches_config_backbones(hub, capsys):
    main(["download", "bundled/joint", "synthetic/watermask_r18_demo"])
    assert "watermask_r18_demo needs no download" in capsys.readouterr().out
    hub.statuses["HEAD"] = 503
    assert download_weights("timm/vit_small_patch14_dinov2.lvd142m").read_bytes() == WEIGHTS
