"""Reading Forkback's own source."""

import ast
from pathlib import Path

import forkback
from forkback.notices import UNKNOWN


def source_nodes():
    for path in Path(forkback.__file__).parent.rglob("*.py"):
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_bytes())))


def notice_codes() -> set[str]:
    """Each is spelt out where its notice is made. One that is passed on is no new code."""
    codes = {UNKNOWN}
    for path, node in source_nodes():
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Notice":
            code = node.args[0]
            if isinstance(code, ast.Constant):
                codes.add(code.value)
            else:
                is_passed_on = ast.unparse(code).endswith(".code") or ast.unparse(code)[0] == "*"
                assert is_passed_on or path.name == "notices.py", f"{path}:{node.lineno}"
    return codes
