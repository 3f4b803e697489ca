"""How to start each program, and how to make it do new work."""

import os
from pathlib import Path
from typing import NamedTuple

from tests.support.servers import when_listening

SAMPLES = Path(__file__).with_name("samples")
PROGRAMS_IN_HOME = (
    ".nvm/versions/node/v24/bin",
    ".pyenv/versions/3.13/bin",
    ".local/bin",
    "go/bin",
)


class Program(NamedTuple):
    start: str
    work: str
    """Makes the program raise a count that only its memory holds, and prints the count."""
    sample: str = ""
    """The folder of samples/ that the workspace starts as."""
    needs: str = ""
    """A program that is not in the home folder, by its name in tests/support/programs.py."""


def web_server(start: str, sample: str, needs: str = "") -> Program:
    return Program(f"{start} & {when_listening(8000)}", "curl -fsS localhost:8000", sample, needs)


# PostgreSQL refuses to run as root.
AS_DATABASE_USER = "runuser -u nobody --" if os.geteuid() == 0 else ""
START_POSTGRES = f"""
install -d -m 700 -o $({AS_DATABASE_USER} id -u) pg
{AS_DATABASE_USER} initdb -D pg -U app --no-sync >/dev/null
{AS_DATABASE_USER} pg_ctl -D pg -l pg/log start >/dev/null
"""
PSQL = "psql -U app postgres -qAt -v ON_ERROR_STOP=1"
START_REDIS = f"redis-server --save '' --daemonize yes >/dev/null; {when_listening(6379)}"
START_VITE = f"npm run dev & {when_listening(5173)}"

MARIADB_SERVER = '--no-defaults --datadir="$PWD/db" --innodb-log-file-size=4M'
MARIADB = "mariadb --no-defaults -S /tmp/mariadb.sock -N test"

PROGRAMS = {
    "vite": Program(START_VITE, "node edit.mjs", "app"),
    "node": web_server("node server.mjs", "node"),
    # An unlogged table is emptied by a crash, and the query needs new workers and shared memory.
    "postgres": Program(
        f"{START_POSTGRES} {PSQL} -c 'CREATE UNLOGGED TABLE t (n int)'",
        f"{PSQL} -c 'INSERT INTO t VALUES (1)' -c 'SET debug_parallel_query = on' \
            -c 'SELECT count(*) FROM t'",
    ),
    "mariadb": Program(
        f"""mariadb-install-db {MARIADB_SERVER} --auth-root-socket-user=$(id -un) --force \
            --basedir="$(dirname "$(command -v mariadbd)")/../mariadb/usr" >/dev/null
        mariadbd {MARIADB_SERVER} --user=$(id -un) --socket=/tmp/mariadb.sock &
        {when_listening(3306)}
        {MARIADB} -e 'CREATE TABLE memory (n INT) ENGINE=MEMORY; CREATE TABLE disk (n INT)'""",
        f"""{MARIADB} -e 'INSERT disk VALUES (1); INSERT memory VALUES (1);
            SELECT COUNT(*) FROM memory'""",
        needs="mariadb",
    ),
    "redis": Program(START_REDIS, "redis-cli incr n", needs="redis"),
    "jvm": web_server("java Server.java", "jvm", needs="java"),
    "go": Program(
        f"pushgateway --persistence.file= & {when_listening(9091)}",
        """echo 'pushed 1' | curl -fsS --data-binary @- localhost:9091/metrics/job/$(date +%N)
        curl -fsS localhost:9091/metrics | grep -c ^pushed""",
    ),
    # The workers count requests in shared memory, and a reload replaces the workers.
    "nginx": Program(
        'nginx -p "$PWD" -c nginx.conf -e stderr',
        """curl -fsS localhost:8000 | awk 'NR == 3 { print $3 }'
        kill -HUP $(cat nginx.pid)""",
        "nginx",
        needs="nginx",
    ),
    "django": web_server("python manage.py runserver", "django"),
    "uvicorn": web_server("python -m uvicorn --loop uvloop --lifespan off app:app", "uvicorn"),
    "jupyter": Program(
        """python -m ipykernel_launcher -f "$PWD/kernel.json" &
        until [ -s kernel.json ]; do sleep 0.05; done; python run_cell.py 'n = 0'""",
        "python run_cell.py 'n += 1; print(n)'",
        "jupyter",
    ),
    "tmux": Program(
        "tmux new -d sh",
        """tmux send-keys 'n=$((n + 1)); tmux set-buffer $n; tmux wait-for -S done' Enter
        tmux wait-for done; tmux show-buffer""",
        needs="tmux",
    ),
    "multiprocessing": web_server("python server.py", "multiprocessing"),
    "chromium": Program(
        f"""chromium-headless-shell --no-sandbox --remote-debugging-port=9222 \
            --user-data-dir=/tmp/profile "file://$PWD/page.html" &
        {when_listening(9222)}""",
        "node click.mjs",
        "browser",
        needs="chromium",
    ),
}
