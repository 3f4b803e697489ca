"""Rules about the shape of the source that no linter holds."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

SOURCE = Path(__file__).parents[1] / "src"


def test_no_modules_import_one_another_in_a_circle():
    """Imports for types and inside functions count. The top package only gathers public names."""
    graph = grimp.build_graph("forkback", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    imports["forkback"] = set()
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_private_members_are_seldom_reached_and_never_without_a_reason():
    lines = (line for path in SOURCE.rglob("*.py") for line in path.read_text().splitlines())
    exemptions = [line for line in lines if re.search(r"noqa\b.*SLF", line)]
    assert len(exemptions) <= 20
    assert [line for line in exemptions if not re.search(r"# noqa: SLF001 \(\w+ .+\)", line)] == []
