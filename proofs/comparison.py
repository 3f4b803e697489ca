"""Sends the same generated requests to the Lean model and to a real `Repo`, and compares them."""

import json
import subprocess
from collections import Counter
from itertools import count
from pathlib import Path
from random import Random

from forkback import ConflictError, ForkbackError, Repo, create_deep_agent
from forkback.agent.folds import Folds
from forkback.repo.repo import core_of, existing
from forkback.repo.steps import parent_steps
from forkback.snapshot import hardlinks
from forkback.testing import ScriptedModel
from tests.support.files import sh, write
from tests.support.metadata import SET_XATTR

PATHS = ["a", "b", "c", "d/a", "d/b", "d/e/a", "f/a", "f/b"]
DIRECTORIES = ["d", "d/e", "f"]
BRANCHES = ["main", "one", "two", "three"]
WORKSPACE = {"a": "first", "b": "first", "d/a": "first", "d/e/a": "first"}
WEIGHTS = {
    "execute": 6,
    "talk": 2,
    "fork": 3,
    "revert": 2,
    "merge": 6,
    "discard": 1,
    "undo": 3,
    "redo": 2,
    "gc": 2,
}


class Disagreement(AssertionError):
    pass


class Model:
    """The process that runs Main.lean, and what it last said that its repo holds."""

    def __init__(self, process: subprocess.Popen) -> None:
        self._process = process

    def send(self, request) -> None:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        self.refused, self.heads = answer["refused"], answer["heads"]
        self.commits = {int(number): held for number, held in answer["commits"].items()}


def compare(model: Model, workspace: Path, seed: int, length: int) -> Counter:
    """Gives how often each kind of request was done, was refused, or met a conflict."""
    write(workspace, WORKSPACE)
    model.send({"start": [_write(path, content) for path, content in WORKSPACE.items()]})
    random, tally = Random(seed), Counter()
    with Repo.open(workspace) as repo:
        pair = _Pair(model, repo, random)
        for kind in random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=length):
            try:
                getattr(pair, kind)()
                result = "done"
            except ForkbackError as error:
                result = "conflict" if isinstance(error, ConflictError) else "refused"
            pair.check(refused=result != "done")
            tally[kind, result] += 1
    return tally


class _Pair:
    """Each request goes to the model first, as the real one may raise."""

    def __init__(self, model: Model, repo: Repo, random: Random) -> None:
        self._model, self._repo, self._random = model, repo, random
        self._commits = [repo.branch("main").head]
        """The real commit for each number that the model has given out."""
        self._texts = (f"text{number}" for number in count())
        self._sent = []

    def execute(self) -> None:
        name, commands = (
            self._branch(),
            [self._command() for _ in range(self._random.randint(0, 3))],
        )
        self._send({"run": [name, [command for command, _ in commands]]})
        lines = [line for _, line in commands]
        branch = existing(self._repo, name)
        output = sh(branch, " && ".join([*lines, "find . -type f -exec grep -H '' {} +"]))
        self._commits.append(branch.head)
        seen = dict(line.removeprefix("./").split(":") for line in output.splitlines())
        expected = self._model.commits[len(self._commits) - 1]["files"]
        self._agree(
            "what a command sees", {p: file["content"] for p, file in expected.items()}, seen
        )

    def talk(self) -> None:
        name, question, reply = self._branch(), next(self._texts), next(self._texts)
        self._step(name, {"userSaid": {"text": question}})
        self._step(name, {"modelSaid": {"text": reply}})
        branch = existing(self._repo, name)
        create_deep_agent(ScriptedModel(lambda _: {"text": reply})).run(question, branch=branch)
        self._commits += reversed(branch.log()[:2])

    def fork(self) -> None:
        number, name = self._commit(), self._random.choice(BRANCHES)
        self._send({"fork": {"origin": number, "branch": name}})
        self._repo.fork(self._commits[number], name)

    def revert(self) -> None:
        number, name = self._commit(), self._branch()
        self._send({"revert": {"branch": name, "target": number}})
        existing(self._repo, name).revert(self._commits[number])

    def merge(self) -> None:
        number, name = self._commit(), self._branch()
        self._send({"merge": {"source": number, "branch": name}})
        before = existing(self._repo, name).head
        self._repo.merge(self._commits[number], name)
        if (after := self._repo.resolve(name)) != before:
            self._commits.append(after)

    def discard(self) -> None:
        name = self._random.choice(BRANCHES[1:])
        self._send({"discard": {"branch": name}})
        self._repo.discard(name)

    def undo(self) -> None:
        self._send("undo")
        self._repo.undo()

    def redo(self) -> None:
        self._send("redo")
        self._repo.redo()

    def gc(self) -> None:
        forget = self._random.random() < 0.4
        self._send({"gc": {"forget": forget}})
        self._repo.gc(keep_days=0 if forget else 30)

    def check(self, refused: bool) -> None:
        model, repo = self._model, self._repo
        numbers = {commit.id: number for number, commit in enumerate(self._commits)}
        self._agree("whether it is refused", model.refused, refused)
        heads = {branch.name: numbers.get(branch.head.id) for branch in repo.branches()}
        self._agree("the heads", model.heads, heads)
        stored = {
            row[0].hex() for row in core_of(repo).store.database.rows("SELECT id FROM commits")
        }
        self._agree("the commits", set(model.commits), {numbers[c] for c in stored & set(numbers)})
        for number, expected in model.commits.items():
            commit = repo.resolve(self._commits[number].id)
            held = {
                "parents": [numbers[parent] for parent in parent_steps(core_of(repo), commit)],
                "messages": list(map(_message, Folds(repo, {}).state_at(commit).messages)),
                "files": _files(repo, commit),
            }
            self._agree(f"commit {number}", expected, held)
        for name, head in model.heads.items():
            replayed = [numbers[step.id] for step in repo.replay(name).steps]
            self._agree(f"the replay of {name}", self._first_parents(head), replayed)

    def _agree(self, subject: str, in_model, in_repo) -> None:
        if in_model != in_repo:
            sent = "\n".join(map(json.dumps, self._sent))
            raise Disagreement(f"{subject}\nmodel: {in_model}\nrepo:  {in_repo}\nafter:\n{sent}")

    def _first_parents(self, number: int) -> list[int]:
        parents = self._model.commits[number]["parents"]
        return [*(self._first_parents(parents[0]) if parents else []), number]

    def _send(self, request) -> None:
        self._sent.append(request)
        self._model.send(request)

    def _step(self, name: str, event) -> None:
        self._send({"step": {"branch": name, "event": event}})

    def _branch(self) -> str:
        """Now and then, one that does not exist."""
        return self._random.choice(list(self._model.heads) * 5 + BRANCHES)

    def _commit(self) -> int:
        """A head, or else any commit ever made, whether or not `gc` has taken it."""
        if self._random.random() < 0.6:
            return self._random.choice(list(self._model.heads.values()))
        return self._random.randrange(len(self._commits))

    def _command(self) -> tuple[dict, str]:
        """For the model, and for a shell."""
        path, name = self._random.sample(PATHS, 2)
        present = self._random.choice(list(WORKSPACE))
        name = path if name == present else name
        directory, text = self._random.choice(DIRECTORIES), next(self._texts)
        choices = {
            f"mkdir -p {Path(path).parent} && printf {text} > {path}": (_write(path, text), 4),
            f"rm -f {path}": ({"remove": {"path": path.split("/")}}, 2),
            f"rm -rf {directory}": ({"remove": {"path": directory.split("/")}}, 1),
            f"if [ -f {present} ]; then {SET_XATTR} {present} user.note {text}; fi": (
                {"setXattr": {"path": present.split("/"), "value": text}},
                2,
            ),
            f"if [ -f {present} ]; then mkdir -p {Path(name).parent}; rm -f {name}; "
            f"ln {present} {name}; fi": (
                {"link": {"path": present.split("/"), "name": name.split("/")}},
                2,
            ),
        }
        (line,) = self._random.choices(list(choices), [weight for _, weight in choices.values()])
        return choices[line][0], line


def _write(path: str, content: str) -> dict:
    return {"write": {"path": path.split("/"), "content": content}}


def _message(message) -> dict | str:
    if "The user ran a command" in message.text:
        return "newsOfCommand"
    if "was merged into your files" in message.text:
        return "newsOfMerge"
    return {"user" if message.role == "user" else "model": {"text": message.text}}


def _files(repo: Repo, commit) -> dict[str, dict]:
    store = core_of(repo).store
    tree = store.snapshot(commit.snapshot).workspace
    groups = hardlinks.groups(store.trees, tree)
    return {
        path.decode(): {
            "content": store.objects.content(entry.content, entry.size).decode(),
            "xattr": dict(entry.xattrs).get(b"user.note", b"").decode() or None,
            "names": sorted(name.decode().split("/") for name in groups.get(entry, [path])),
        }
        for path, _, entry in store.trees.changes(None, tree)
        if entry.is_file
    }
