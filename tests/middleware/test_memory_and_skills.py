import pytest

from forkback import ContextLimits, FilesystemBackend, Repo, create_deep_agent, tool
from forkback.repo.core import Core
from tests.support.agents import DONE, Recording, die, killed, results, steps, use

crash = tool(name="crash", effect="reversible")(lambda: die())
SKILL = "---\nname: pdf\ndescription: Fill in forms\n---\nSECRET BODY\n"


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def system_of(root, **options):
    model = Recording(DONE)
    create_deep_agent(model, backend=FilesystemBackend(root), **options).run("go")
    return model.requests[0].system


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_memory_is_global_then_project(tmp_path, forkback_home, encoding):
    put(forkback_home / "global/AGENTS.md", "Be brief.")
    put(tmp_path / "AGENTS.md", "Use tabs.\r\nCafé.\r\n".encode(encoding))
    system = system_of(tmp_path, memory=True)
    assert system.index("Be brief.") < system.index(">\nUse tabs.\nCafé.\n<")


def test_what_is_learned_reaches_other_projects_until_it_is_reverted(main, tmp_path):
    model = Recording(use("write_file", file_path="/global/AGENTS.md", content="Use uv."), DONE)
    start = main.head
    create_deep_agent(model, memory=True).run("Always use uv", branch=main)
    assert "Use uv." in system_of(tmp_path, memory=True)
    main.revert(start)
    assert "Use uv." not in system_of(tmp_path, memory=True)


def test_changes_between_turns_are_appended_and_a_fork_from_before_lacks_them(repo, main):
    model = Recording(DONE, DONE)
    agent = create_deep_agent(model, memory=True, skills=["skills"])
    agent.run("one", branch=main)
    fork = repo.fork(main.head, "fork")
    main.exec(f"mkdir -p skills/pdf; echo '{SKILL}' > skills/pdf/SKILL.md; echo Tabs > AGENTS.md")
    told = agent.run("two", branch=main).messages[-3].text
    assert ("Tabs" in told, "Fill in forms" in told, "SECRET BODY" in told) == (True, True, False)
    assert len(agent.run("two", branch=fork).messages) == 4
    assert len({each.system for each in model.requests}) == 1


def test_memory_and_skills_survive_a_kill(workspace):
    put(workspace / "skills/pdf/SKILL.md", SKILL)
    learn = use("write_file", file_path="AGENTS.md", content="Use tabs.")
    model = Recording(use("read_file", file_path="skills/pdf/SKILL.md"), learn, use("crash"), DONE)
    agent = create_deep_agent(model, [crash], memory=True, skills=["skills"])
    with killed(workspace, agent) as repo:
        result = agent.run(branch=repo.branch())
    assert "Fill in forms" in model.requests[0].system
    assert "SECRET BODY" in results(result)[0]
    assert "Use tabs." in result.messages[-2].text


@pytest.mark.parametrize(
    ("content", "description"),
    [
        (SKILL, "Fill in forms"),
        (SKILL.encode("utf-8-sig"), "Fill in forms"),
        (SKILL.replace("\n", "\r\n").encode("utf-16"), "Fill in forms"),
        ("---\nname: pdf\ndescription: Forms\n---", "Forms"),
        ("---\nname: pdf\ndescription: Forms\nallowed-tools:\n  - Read\n---\n", "Forms"),
        ("---\nname: pdf\ndescription: [Forms, tables]\n---\n", "Forms, tables"),
        ("---\nname: pdf\ndescription: Use when: x\n---\n", "Use when: x"),
        ('---\nname: "pdf"\ndescription: Use when: x\n  or y\n---\n', "Use when: x or y"),
        ("---\nname: pdf\ndescription: >-\n  Two\n  lines\n---\n", "Two lines"),
        ("---\nname: pdf\ndescription: Forms\nmetadata:\n\tversion: 1\n---\n", "Forms"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_skills_load_as_people_write_them(tmp_path, content, description):
    put(tmp_path / "skills/pdf/SKILL.md", content)
    system = system_of(tmp_path, skills=["/skills/"])
    assert f"- pdf (/skills/pdf/SKILL.md): {description}\n" in system
    assert "SECRET BODY" not in system


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Just text", "front matter"),
        ("---\nname: bad\n---\n", "no description"),
        ("---\n[\n---\n", "not valid YAML"),
        ("---\n\x1b[32mdescription: Green\n---\n", "special characters are not allowed"),
        (b"\0\1\2\0\0\0\xff", "binary"),
    ],
)
def test_a_hopeless_skill_warns_and_the_rest_load(tmp_path, content, cause):
    put(tmp_path / "skills/bad/SKILL.md", content)
    put(tmp_path / "skills/pdf/SKILL.md", SKILL)
    with pytest.warns(UserWarning, match=f"/skills/bad/SKILL.md.*{cause}"):
        assert "Fill in forms" in system_of(tmp_path, skills=["/skills"])


def test_the_last_source_wins(tmp_path):
    put(tmp_path / "team/pdf/SKILL.md", SKILL)
    put(tmp_path / "mine/pdf/SKILL.md", SKILL.replace("Fill in", "Sign"))
    system = system_of(tmp_path, skills=["/team", "/absent", "/mine"])
    assert ("Sign forms" in system, "Fill in forms" in system) == (True, False)


def test_a_skills_body_leaves_at_the_next_compaction(tmp_path):
    put(tmp_path / "skills/pdf/SKILL.md", SKILL)
    pad = tool(name="pad")(lambda size: "word " * size)
    read = use("read_file", file_path="/skills/pdf/SKILL.md")
    model = Recording(use("pad", size=2000), read, use("pad", size=1200), DONE)
    limits = ContextLimits(window=4000, keep=0.6)
    agent = create_deep_agent(
        model, [pad], backend=FilesystemBackend(tmp_path), skills=["/skills"], context_limits=limits
    )
    result = agent.run("go", branch=Repo(Core.in_memory()).branch())
    assert len(steps(result.branch, "compact")) == 1
    assert "Read it again" in results(result)[0]
    assert "SECRET BODY" not in repr(result.messages)


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    put(tmp_path / "skills/pdf/SKILL.md", SKILL)
    put(tmp_path / "notes.md", "Be brief.")
    model, backend = Recording(DONE), FilesystemBackend(tmp_path, virtual_mode=False)
    create_deep_agent(model, backend=backend, memory=["~/notes.md"], skills=["~/skills"]).run("go")
    assert "Be brief." in model.requests[0].system and "Fill in forms" in model.requests[0].system


def test_a_lowercase_skill_file_loads_unless_the_usual_one_is_beside_it():
    skill = "---\ndescription: {}\n---\n".format
    files = {
        "/skills/tea/skill.md": skill("Brews tea"),
        "/skills/both/skill.md": skill("The lowercase one"),
        "/skills/both/SKILL.md": skill("The usual one"),
        "/alone/skill.md": skill("Stands alone"),
    }
    model = Recording(DONE)
    create_deep_agent(model, skills=["/skills", "/alone"]).run("go", files=files)
    assert [line for line in model.requests[0].system.splitlines() if ".md)" in line] == [
        "- alone (/alone/skill.md): Stands alone",
        "- both (/skills/both/SKILL.md): The usual one",
        "- tea (/skills/tea/skill.md): Brews tea",
    ]
