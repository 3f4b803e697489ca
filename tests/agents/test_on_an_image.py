"""An agent that is installed in an image is wrapped like one on the host."""

import shutil

import pytest

from tests.agents.user import steps
from tests.support.images import debian_image

pytestmark = pytest.mark.timeout(300)


@pytest.mark.parametrize("agent", ["claude", "opencode"], indirect=True)
def test_a_rewind_brings_back_a_system_file(agent, model, cli, repo, tmp_path):
    image = debian_image(tmp_path / "debian", WorkingDir="/app")
    cli("wrap", "--image", image, "--", "sh", "-c", "pwd >where")
    version = repo.branch().read_file("/etc/debian_version").decode().strip()
    repo.branch().upload(shutil.which(agent.name), f"/usr/local/bin/{agent.name}")

    # Within `sh -c`, opencode does not ask about a path outside the project.
    remove, read = (agent.shell(f"sh -c '{verb} /etc/debian_version'") for verb in ("rm", "cat"))
    model.script(agent.shell("cat where"), remove, "Removed")
    cli("wrap", "--", *agent.headless, "Tidy up", timeout=120)
    assert "/app" in model.requests[1].text
    cli("exec", "--", "test", "-e", "/etc/debian_version", status=1)

    cli("rewind", next(step["id"] for step in steps(cli) if "cat where" in str(step["event"])))
    model.script(read, "Found")
    cli("wrap", "--", *agent.headless, "Which version?", timeout=120)
    last = model.requests[-1].text
    assert "cat where" in last and version in last and "rm /etc" not in last
