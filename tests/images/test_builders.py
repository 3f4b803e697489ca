"""Dockerfiles, built by the real buildah, Podman and Docker under `scripts/with-builders`."""

import os
import shutil

import pytest

from tests.support.files import remove_home
from tests.support.images import base_layer, has_real_users

DOCKERFILE = """FROM scratch AS base
ADD base.tar /
FROM base AS maker
RUN echo built >/file
FROM base
ENV GREETING=hello
COPY --from=maker /file /app/
RUN chown -R app /app && rm /bin/vi && ln /app/file /app/link
RUN true
RUN true
USER app
WORKDIR /app
"""
BUILDERS = ("buildah", "podman", "docker")


@pytest.fixture
def context(tmp_path):
    (folder := tmp_path / "context").mkdir()
    (folder / "base.tar").write_bytes(base_layer())
    (folder / "Dockerfile").write_text(DOCKERFILE)
    return folder


@pytest.fixture(params=BUILDERS)
def builder(request, context, home, tmp_path, monkeypatch):
    """The name of the only builder on PATH."""
    name = request.param
    if not os.environ.get("FORKBACK_TEST_BUILDERS"):
        pytest.skip("the builders run only under scripts/with-builders, which needs root")
    if name != "docker" and not has_real_users():
        pytest.skip(f"{name} needs subordinate ids")
    (programs := tmp_path / "bin").mkdir()
    for program in (name, "runc", "cc", "as", "ld", "newuidmap", "newgidmap"):
        if found := shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"):
            (programs / program).symlink_to(found)
    if os.geteuid():
        monkeypatch.setenv("STORAGE_DRIVER", "vfs")
        monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")
    monkeypatch.delenv("_CONTAINERS_ROOTLESS_UID", raising=False)
    with monkeypatch.context() as alone:
        alone.setenv("PATH", str(programs))
        yield name
    remove_home(home)


def test_a_dockerfile_is_built(cli, builder, context):
    line = "echo $GREETING $(whoami) $(cat file) >>file; cat link; test ! -e /bin/vi"
    done = cli("exec", "--dockerfile", context, "--", "sh", "-c", line)
    assert done.stdout == "built\nhello app built\n"
    cli("exec", "--dockerfile", context / "Dockerfile", "--", "true")
    (context / "Dockerfile").write_text(f"{DOCKERFILE}RUN false\n")
    failed = cli("exec", "-b", "other", "--dockerfile", context, "--", "true", status=125)
    assert f"`{builder} build` failed" in failed.stderr
