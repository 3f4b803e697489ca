"""The command loads only the types of an SDK that it uses, and any of them can be loaded so."""

import subprocess
import sys

PROGRAM = """
import sys
from forkback.cli.libraries import load_less

load_less()
import openai

assert "openai.types.eval_create_params" not in sys.modules
assert openai.types.chat.ChatCompletion.model_construct(id="a").id == "a"
assert not hasattr(openai.types, "Missing")
for package in (openai.types.responses, openai.types):
    assert len([getattr(package, name) for name in reversed(package.__all__)]) > 50
assert "openai.types.eval_create_params" in sys.modules
"""


def test_types_load_on_use_and_in_any_order():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
