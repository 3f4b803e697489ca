import shutil

from tests.support.files import git, sh, state, write

BEFORE = {
    "long": "".join(f"{number}\n" for number in range(100)),
    "crlf": "a\r\nb\r\n",
    "unended": "a\nb",
    "binary": bytes(range(256)) * 9,
    "gone binary": b"\0",
    "gone": "x\n",
    "gone empty": "",
    "emptied": "x\n",
    "to link": "x\n",
    "to directory": "x\n",
    "script": "x\n",
}
CHANGES = r"""set -e
sed -i '1d; s/^20$/x/; s/^24$/y/; s/^70$/z\nz/; $a end' long
printf 'a\r\nB\r\n' > crlf; printf 'a\nb\nc' > unended; printf '\0\1' >> binary
rm gone 'gone binary' 'gone empty' 'to link' 'to directory'; : > emptied; : > 'new empty'
ln -s /nowhere 'to link'; mkdir 'to directory'; echo x > 'to directory/a b'; rm -r src; echo f > src
chmod +x script; head -c 5000 /dev/urandom > random; printf '\0' >> random
echo 1 > $'tab\tnew\nline'; echo 2 > 'q"uo\te é'; echo 3 > $'\xff'; printf '\xe9\n-- x\n' > latin
"""


def test_git_apply_takes_the_patch_both_ways(repo, workspace, tmp_path):
    write(workspace, BEFORE)
    before, copy = state(workspace), shutil.copytree(workspace, tmp_path / "copy")
    main = repo.branch()
    sh(main, CHANGES)
    patch = repo.diff(main).patch
    backward = repo.diff(main, "main~1").patch
    repo.apply(main)
    git(copy, "apply", input=patch)
    assert state(copy) == state(workspace)
    git(copy, "apply", input=backward)
    assert state(copy) == before
    assert repo.diff(main).patch == b""


def test_ignored_files_and_mere_touches_are_left_out(repo, main):
    sh(main, "touch README.md src; echo 1 > a.log; echo 2 > b; mkdir empty")
    diff = repo.diff(main)
    assert diff.paths == ("b", "empty")
    assert b"a.log" not in diff.patch
    assert [notice.split(": ")[-1] for notice in diff.notices] == ["a.log.", "empty."]
    assert b"+++ b/a.log" in repo.diff(main, all=True).patch


def test_unsynced_leaves_out_git_ignored_files_and_what_apply_wrote(repo, main, workspace):
    sh(main, "echo agent > README.md")
    repo.apply(main)
    git(workspace, "init", "-q")
    write(workspace, {"debug.log": "x"})
    assert main.unsynced() == ()
    write(workspace, {"src/app.py": "edited"})
    assert main.unsynced() == ("src/app.py",)
    main.sync()
    assert main.unsynced() == ()
