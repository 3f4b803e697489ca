import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
PRINTS = {
    "best_of": "+    return w * h",
    "find_bad_step": "$ echo oops >> numbers.txt broke it, as 7 forks",
    "what_if": "kept the edit: it fixes jam",
    "rollouts": "advantage +0.50",
}


@pytest.mark.parametrize("name", PRINTS)
def test_the_example_runs(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert PRINTS[name] in capsys.readouterr().out
