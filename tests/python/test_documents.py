"""The examples, the documents' programs, the type stubs and the benchmark work."""

import ast
import re

import pytest

import tilewire as tw
from jobs import ROOT, launched, need_gpu, run

ON_GPU = 'device="cuda'


def programs():
    for path in sorted(ROOT.glob("examples/*.py")):
        yield pytest.param(path.read_text(), id=path.name)
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]):
        blocks = re.findall(r"^```python\n(.*?)^```$", path.read_text(), re.MULTILINE | re.DOTALL)
        for number, block in enumerate(blocks, 1):
            yield pytest.param(block, id=f"{path.name}-{number}{'-cuda' * (ON_GPU in block)}")


@pytest.mark.parametrize("source", list(programs()))
def test_program_runs_on_two_ranks(source, tmp_path):
    if ON_GPU in source:
        need_gpu()
    if "import torch" in source:
        pytest.importorskip("torch")
    (tmp_path / "program.py").write_text(source)
    run(launched(2, "-W", "error::RuntimeWarning", "program.py"), cwd=tmp_path)


@pytest.mark.parametrize("name", ["README.md", "docs/python.md", "scripts/demo"])
def test_installing_starts_with_what_debians_pip_needs(name):
    before, found, _ = (ROOT / name).read_text().partition("pip install .")
    assert found
    for step in ("python3-venv", "python3-dev", "python3 -m venv", "bin/activate"):
        assert step in before


def test_stubs_declare_what_the_extension_has():
    def public(names):
        return {name for name in names if not name.startswith("_")}

    stubs = ast.parse((ROOT / "python/tilewire/_core.pyi").read_text()).body
    declared = {
        node.name: node for node in stubs if isinstance(node, ast.ClassDef | ast.FunctionDef)
    }
    assert public(declared) == public(dir(tw._core))
    for name in public(declared):
        actual = getattr(tw._core, name)
        members = {name: (declared[name], actual)}
        if isinstance(actual, type):
            methods = [node for node in declared[name].body if isinstance(node, ast.FunctionDef)]
            assert public(node.name for node in methods) == public(dir(actual))
            members = {
                node.name: (node, getattr(actual, node.name))
                for node in methods
                if node.name == "__init__" or not node.name.startswith("_")
            }
        for node, member in members.values():
            if not isinstance(member, property):
                bound = re.findall(r"[(,] ?(\w+):", member.__doc__.splitlines()[0])
                written = [a.arg for a in node.args.args + node.args.kwonlyargs if a.arg != "self"]
                assert written == bound, node.name


@pytest.mark.full
def test_the_benchmark_verifies_its_results_and_prints_its_targets(torch):
    output = run(launched(2, ROOT / "bench" / "ep_python.py", "--quick"))
    assert "30x" in output


@pytest.mark.full
def test_the_copy_benchmark_verifies_its_results():
    assert "batch, wait" in run(launched(1, ROOT / "bench" / "copy_python.py"))
