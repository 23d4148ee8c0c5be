"""A wheel and a git URL both give a package that runs outside the checkout, and its source keeps its shape."""

import ast
import importlib.util
import inspect
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import networkx as nx
import pytest

import autoshard
from autoshard.options import DEFAULTS

ROOT = Path(__file__).parent.parent
WITHOUT_EXAMPLE = {"PASSES", "Annotation", "AutoshardError", "AutoshardWarning", "MemoryBudgetError"}
FRAGMENT = re.compile(  # pronouns, question words and prepositions, which begin a detail or half a sentence
    r"(It|Its|They|Their|Those|These|That|Our|One|Some|All"
    r"|What|How|Where|Why|When|Which|Whether|For|Of|From|With|In|As)\b"
)
SCRIPT = """
import pathlib, torch, solver, autoshard, autoshard_solver
for package in (autoshard, autoshard_solver):
    folder = pathlib.Path(package.__file__).parent
    assert folder.parent.name == "site" and (folder / "py.typed").exists(), folder
assert solver.MINE
autoshard.make_plan(torch.nn.Linear(8, 8), (2,), (torch.ones(2, 8),)).to_html("plan.html")
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_wheel_built_from_a_git_url_runs_beside_a_solver_of_the_users(tmp_path):
    source, user = tmp_path / "source", tmp_path / "user"
    for folder in ("autoshard", "solver"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        run("git", *command.split(), cwd=source)
    pip = sys.executable, "-m", "pip"
    run(*pip, "wheel", "--no-deps", "-w", tmp_path, f"git+{source.as_uri()}")
    run(*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl"))
    assert list((tmp_path / "site").glob("*.dist-info/**/LICENSE"))
    user.mkdir()
    (user / "solver.py").write_text("MINE = True\n")
    run(sys.executable, "-c", SCRIPT, cwd=user, env={"PYTHONPATH": str(tmp_path / "site")})
    assert (user / "plan.html").stat().st_size > 1000


def sources():
    """The syntax tree of each module, by its name."""
    trees = {}
    for home, package in ((ROOT, "autoshard"), (ROOT / "solver", "autoshard_solver")):
        for path in (home / package).rglob("*.py"):
            name = ".".join(path.relative_to(home).with_suffix("").parts)
            trees[name] = ast.parse(path.read_text(encoding="utf-8"))
    return trees


def classes():
    return [
        (module, node) for module, tree in sources().items() for node in ast.walk(tree) if type(node) is ast.ClassDef
    ]


def test_every_class_has_a_name_of_its_own():
    homes = {}
    for module, node in classes():
        homes.setdefault(node.name.lstrip("_"), []).append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def says_what_it_is(docstring):
    """Whether it begins with a sentence about the class, as far as the first word and the length can show."""
    sentence = re.split(r"\.(?:\s|$)", docstring or "")[0]
    words = sentence.split()
    return sentence != docstring and len(words) >= 4 and words[0][0].isupper() and not FRAGMENT.match(sentence)


def test_every_class_has_a_docstring_that_says_what_it_is():
    fragments = None, "`size` is in bytes.", "It has no values.", "What a call does.", "One pass.", "Holds a few ops"
    assert not any(map(says_what_it_is, fragments))
    assert [f"{module}.{node.name}" for module, node in classes() if not says_what_it_is(ast.get_docstring(node))] == []


def keywords(function):
    return {p.name: p for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY}


def test_the_public_functions_list_the_same_options_as_the_manual():
    listed = keywords(autoshard.auto_parallelize)
    table = (ROOT / "docs/reference/api.md").read_text().partition("| Option |")[2].partition("\n\n")[0]
    assert {row.split("`")[1] for row in table.splitlines()[2:]} == listed.keys()
    assert [name for name in listed if f"{name}: " not in autoshard.auto_parallelize.__doc__] == []
    assert listed.keys() - DEFAULTS.keys() == {"backend", "plan", "check_inputs", "param_init_fn"}
    assert [name for name in DEFAULTS if listed[name].default != DEFAULTS[name]] == ["join_batches", "microbatches"]
    verify, make_plan = keywords(autoshard.verify), keywords(autoshard.make_plan)
    assert [name for name in listed | verify if verify.get(name) != listed.get(name)] == ["tolerance"]
    assert [name for name in listed | make_plan if make_plan.get(name) != listed.get(name)] == ["backend", "plan"]


@pytest.mark.parametrize("name", sorted({*autoshard.__all__} - WITHOUT_EXAMPLE))
def test_public_names_have_an_example(name):
    assert ast.parse(textwrap.dedent(inspect.getdoc(getattr(autoshard, name)).split("::\n\n")[1].split("\n\n")[0])).body


def imported(module, tree):
    """Every name that might be a module, also from imports inside functions and those for type checking only."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("depth", [2, None], ids=["packages", "modules"])
def test_there_is_no_import_cycle(depth):
    trees, graph = sources(), nx.DiGraph()
    del trees["autoshard.__init__"]  # it imports each name on first use
    for module, tree in trees.items():
        for name in imported(module, tree):
            base = name.rpartition(".")[0]
            found = [other for other in (name, f"{name}.__init__", base, f"{base}.__init__") if other in trees]
            if found:
                graph.add_edge(*(".".join(end.split(".")[:depth]) for end in (module, found[0])))
    assert graph.has_edge("autoshard.api", "autoshard.options")
    assert [sorted(group) for group in nx.strongly_connected_components(graph) if len(group) > 1] == []


def test_the_benchmarks_and_examples_import_only_modules_that_exist():
    known = {name.removesuffix(".__init__") for name in sources()}
    for path in [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("examples/*.py")]:
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        assert {node.module for node in nodes if node.module.startswith("autoshard")} <= known, path
