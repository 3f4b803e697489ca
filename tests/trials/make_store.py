"""Makes the sample store of the present format. One that is committed is never made again.

Run as root in a private mount namespace, with an empty /srv and HOME=/srv/home.
"""

import tarfile
from pathlib import Path

from forkback import Permissions, Repo, create_deep_agent
from forkback.repo.repo import core_of
from forkback.store.schema import FORMAT
from forkback.testing import ScriptedModel
from tests.support.agents import use
from tests.support.files import sh, write
from tests.support.metadata import SET_XATTR

PLAN = [{"content": "Greet the world", "status": "completed"}]
SCRIPT = [
    use("write_todos", todos=PLAN),
    use("edit_file", file_path="src/app.py", old_string="Hello", new_string="Hello, world"),
    use("execute", command="cat src/app.py"),
    {"text": "It greets the world now."},
]
NUMBERS = "seq -f %0100g 12000"
"""It prints enough for several blocks and a pack, and compresses well."""

if __name__ == "__main__":
    workspace = Path("/srv/project")
    write(workspace, {"README.md": "# Greeter\n", "src/app.py": 'print("Hello")\n', "old": "old\n"})
    with Repo.open(workspace) as repo:
        main = repo.branch("main")
        create_deep_agent(ScriptedModel(SCRIPT)).run("Greet the world", branch=main)
        side = repo.fork(main, "side")
        sh(side, "mkdir empty wide; for n in $(seq 70); do echo $n > wide/$n; done; rm old")
        sh(main, "ln -s src/app.py link; chmod 755 src/app.py; echo outside > ~/note")
        repo.merge(side, main)
        repo.apply(main)
        sh(side, "for n in 1 2 3 4 5; do yes $n | head -c 256K; done > large")
        narrow = repo.fork(main, "narrow", permissions=Permissions(read_only=["src"]))
        sh(narrow, f"{NUMBERS} > numbers; ln numbers twin; {SET_XATTR} twin user.tag kept")
        sh(narrow, "(echo first; cat numbers) > shifted")
        narrow.post("Unread")
        main.note("Looks right", data={"score": 1})
        sh(main, "echo mistake > README.md")
        main.revert("main~1")
        repo.push("/srv/remote", "narrow", yes=True)
        repo.stop()
    with tarfile.open(Path(__file__).with_name(f"format-{FORMAT}.tar.xz"), "x:xz") as archive:
        for part in ("store.sqlite", "packs", "workspace"):
            archive.add(f"{core_of(repo).store.path}/{part}", f"store/{part}")
        archive.add(workspace, "project")
        archive.add("/srv/remote", "remote")
