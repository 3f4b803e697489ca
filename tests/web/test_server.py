"""Who may talk to `forkback ui`, and what it does with requests that its page would not send."""

import json
import signal
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import psutil

READ_NAMES = "graph step messages changes marks patch search history ports"
READS = ["/", *(f"/api/{name}" for name in READ_NAMES.split())]
WRITES = [f"/api/{name}" for name in ("fork", "revert", "apply", "merge", "undo", "redo", "open")]


def ask(ui, path, method="GET", headers=None, body=None, **query):
    address = urlsplit(ui.address)
    query = {"token": address.query.removeprefix("token=")} | query
    connection = HTTPConnection(address.netloc)
    connection.request(method, f"{path}?{urlencode(query)}", body, headers or {})
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def test_it_answers_only_on_loopback_to_its_own_page_with_the_token(ui, repo, main):
    port = urlsplit(ui.address).port
    sockets = psutil.Process(ui.pid).net_connections()
    assert [tuple(each.laddr) for each in sockets] == [("127.0.0.1", port)]

    strangers = [
        {"token": ""},
        {"token": "wröng"},
        {"headers": {"Host": f"rebound.example:{port}"}},
        {"headers": {"Host": f"localhost.example:{port}"}},
        {"headers": {"Origin": "https://elsewhere.example"}},
        {"headers": {"Origin": f"http://127.0.0.1:{port + 1}"}},
        {"headers": {"Origin": "null"}},
    ]
    for stranger in strangers:
        for path in READS + WRITES:
            method = "GET" if path in READS else "POST"
            refused = ask(ui, path, method, step="main", name="theirs", **stranger)
            assert refused.status == 403, (path, stranger)
    assert ask(ui, "/api/fork", "GET", step="main", name="theirs").status == 405
    assert [each.name for each in repo.branches()] == ["main"]

    assert ask(ui, "/static/main.js", token="").status == 200
    for path in ("/static/../app.py", "/static/%2e%2e/app.py", "/static/../api/graph"):
        assert ask(ui, path, token="").status == 404

    tunnelled = ask(ui, "/", headers={"Host": "localhost:9000"})
    assert tunnelled.status == 200
    assert "default-src 'none'" in tunnelled.headers["Content-Security-Policy"]
    assert "frame-ancestors 'none'" in tunnelled.headers["Content-Security-Policy"]


def test_bad_requests_are_explained_and_ctrl_c_ends_it(ui, repo, main, cli):
    assert "Unknown revision" in ask(ui, "/api/step", step="nothing").text
    assert "not a valid branch name" in ask(ui, "/api/fork", "POST", step="main", name="a b").text
    assert (
        "no branch 'gone'"
        in ask(ui, "/api/revert", "POST", step="main", branch="gone", head="").text
    )
    assert "no such change" in ask(ui, "/api/patch", old="main", new="main", key="../x").text
    assert len(json.loads(ask(ui, "/api/graph", after="not hex").text)["steps"]) == 1

    repo.fork("main", "seen")
    seen = json.dumps(json.loads(ask(ui, "/api/graph").text)["undo"])
    repo.fork("main", "unseen")
    assert "no longer the latest" in ask(ui, "/api/undo", "POST", body=seen).text
    assert len(repo.branches()) == 3

    before = main.head
    main.note("one more")
    stale = ask(ui, "/api/revert", "POST", step="main~1", branch="main", head=before.id)
    assert "has just moved" in stale.text
    for body in ("{", "[]", '{"revision": 1}', '{"revision": "main", "on_conflict": "both"}'):
        assert ask(ui, "/api/apply", "POST", body=body).status == 400

    assert "no branch 'gone'" in cli("ui", "main", "gone", status=2).stderr
    taken = cli("ui", "--port", str(urlsplit(ui.address).port), status=1)
    assert "Leave out --port" in taken.stderr

    ui.send_signal(signal.SIGINT)
    assert ui.wait(20) == 0
