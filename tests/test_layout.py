"""Data flows one way: probes or readers, then the trace, then analysis, then views."""

import ast
import re

import pytest
from support import ROOT

import diag
from diag.analysis.rules import RULES

BASE = {"errors", "units", "files", "trace"}
MAY_IMPORT = {
    "probes": BASE,
    "readers": BASE,
    "virtual": BASE | {"probes"},
    "analysis": BASE,
    "views": BASE | {"analysis"},
} | dict.fromkeys(BASE, BASE)
FRAMEWORKS = {"mxnet", "tensorflow", "keras", "paddle"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted(MAY_IMPORT))
def test_import_direction(part):
    paths = [*ROOT.glob(f"diag/{part}/**/*.py"), *ROOT.glob(f"diag/{part}.py")]
    names = [name.split(".") for path in paths for name in imports(path)]
    assert paths and {name[1] for name in names if name[0] == "diag"} <= MAY_IMPORT[part] | {part}
    assert not {name[0] for name in names} & FRAMEWORKS
    if part == "analysis":
        assert not {name[0] for name in names} & {"matplotlib", "seaborn", "pynvml", "IPython"}


def test_the_views_know_no_framework():
    text = " ".join(path.read_text().lower() for path in ROOT.glob("diag/views/*.py"))
    assert not [name for name in FRAMEWORKS if name in text]


def test_the_docs_cover_every_public_name_and_finding():
    reference, findings = (
        (ROOT / f"docs/{name}.md").read_text() for name in ("reference", "findings")
    )
    assert all(getattr(diag, name) and f"diag.{name}" in reference for name in diag.__all__)
    assert all(f"`{name}" in reference for name in dir(diag.Profile) if not name.startswith("_"))
    assert all(f"`{name}`" in findings for name in RULES)


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("data/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
