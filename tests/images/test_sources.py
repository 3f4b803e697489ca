"""Images that come from a real registry."""

import json
import subprocess

import pytest

from forkback import ForkbackError
from forkback.errors import UsageError
from tests.support.files import sh
from tests.support.images import base_layer, entry, layer, write_layout
from tests.support.programs import needs
from tests.support.terminal import Terminal


@pytest.fixture
def tiny(tmp_path):
    return write_layout(tmp_path / "tiny", [base_layer(), layer(entry("app/file", "pulled"))])


@pytest.mark.parametrize("form", ["oci", "v2s2"])
def test_a_pull_uses_the_login_and_is_not_repeated(repo, registry, tiny, form, monkeypatch):
    reference = registry.push(tiny, "team/tiny:1", f"--format={form}")
    with pytest.raises(ForkbackError, match=r"authentication required.*skopeo login"):
        repo.branch(image=reference)
    registry.log_in()
    with pytest.raises(ForkbackError, match=r"missing: reading manifest .*unknown\. Check"):
        repo.branch(image=f"{reference}-missing")
    with monkeypatch.context() as small, pytest.raises(UsageError, match="larger than 1,024"):
        small.setenv("FORKBACK_MAX_IMAGE_BYTES", "1K")
        repo.branch(image=reference)
    assert sh(repo.branch(image=reference), "cat /app/file") == "pulled"
    registry.process.kill()
    assert sh(repo.branch("offline", image=reference), "cat /app/file") == "pulled"


def test_dockers_login_works_and_a_terminal_shows_progress(registry, tiny, home, workspace):
    reference = registry.push(tiny, "tiny")
    (home / ".docker").mkdir()
    logins = {"auths": {registry.host: {"auth": "dGVzdGVyOnNlY3JldA=="}}}
    (home / ".docker/config.json").write_text(json.dumps(logins))
    terminal = Terminal(home, workspace).start("exec", "--image", reference, "cat", "/app/file")
    try:
        terminal.see("Downloading the image", "Unpacking the image", "pulled", "exit status 0")
    finally:
        terminal.tmux("kill-server")


def test_a_pulled_branch_names_the_digest_though_the_tag_has_moved(
    cli, registry, tiny, tmp_path, forkback_home
):
    reference = registry.push(tiny, "tiny")
    registry.log_in()
    cli("exec", "--image", reference, "--", "sh", "-c", "echo ' and kept' >>/app/file")
    cli("push", tmp_path / "remote", "--yes")
    registry.push(write_layout(tmp_path / "newer", [base_layer()]), "tiny")
    cli("discard", "main")
    cli("gc", "--keep-days=0")
    assert not list(forkback_home.glob("images/layers/*"))

    notice = cli("pull", tmp_path / "remote").stderr
    pinned = notice.split("'")[1]
    assert pinned.startswith(f"{reference}@sha256:")
    assert "exists already" in cli("exec", "--image", reference, "true", status=125).stderr
    assert cli("exec", "--image", pinned, "cat", "/app/file").stdout == "pulled and kept\n"


def test_an_archive_that_skopeo_wrote(repo, tiny, tmp_path):
    needs("skopeo")
    archive = f"docker-archive:{tmp_path}/saved.tar:tiny:1"
    subprocess.run(["skopeo", "copy", "-q", tiny, archive], check=True)
    assert sh(repo.branch(image=archive), "cat /app/file") == "pulled"
