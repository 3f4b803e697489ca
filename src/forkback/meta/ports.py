"""Under the portable driver forks share the host's ports, and their servers compete for them."""

from forkback import Branch, Commit, Repo
from forkback.errors import BusyError
from forkback.notices import Notice, Notices
from forkback.repo.repo import core_of
from forkback.threads import to_the_end

_CAUSE = "Under the portable driver, branches share the host's ports."
CROWDED = Notice(
    "ports-shared",
    f"{_CAUSE} Another had processes running, so a fork's server may not have started, and a check "
    "that calls a port may have scored the wrong branch. If so, run `forkback stop` and search "
    "again. Attempts that start servers need LocalExecutor(parallel=1).",
)


def competes_for_ports(repo: Repo, start: Commit) -> bool:
    """Whether forks of a commit would compete for the ports of its processes."""
    return shares_ports(repo) and bool(core_of(repo).snapshot(start).processes)


def make_way(branch: Branch) -> Notices:
    """Park a branch that is about to be replaced by one of its forks, if they need its ports."""
    if not competes_for_ports(branch.repo, branch.head):
        return ()
    try:
        branch.repo.stop(branch)
    except BusyError:
        return ()
    text = f"{_CAUSE} So {branch.name} was stopped, to free its own for the attempts."
    return (Notice("stopped-for-ports", text),)


async def crowding(fork: Branch) -> Notices:
    """A warning, if another branch may hold a port that this one needs."""
    repo = fork.repo
    core = core_of(repo)
    if not ((driver := core.driver) and shares_ports(repo)):
        return ()
    live = await to_the_end(driver.running)
    # A sandbox is also live while it runs a command, so count only those with recorded processes.
    tips = filter(None, map(core.history.tip, live.keys() - {fork.name}))
    heads = (core.history.commit(tip.head) for tip in tips)
    return (CROWDED,) if any(competes_for_ports(repo, head) for head in heads) else ()


def shares_ports(repo: Repo) -> bool:
    driver = core_of(repo).driver
    return driver is not None and not driver.capabilities.own_ports
