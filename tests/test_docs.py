"""The examples, and every snippet and command in the README and the docs."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from jobs import compose, write_folder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    ("name", "result", "least"),
    [
        ("explore_table", "agreement", 0.8),
        ("bottleneck", "explained", 0.5),
        ("embeddings", "accuracy", 0.7),
    ],
)
def test_examples(name, result, least, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path(str(ROOT / "examples" / f"{name}.py"))[result] > least
    assert list(tmp_path.glob("*.png"))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_python_snippets_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, stored in (("my_run", "patches"), ("my_mnist_run", "autoencoder")):
        shutil.copytree(ROOT / "tests" / "stored_runs" / "v1" / stored, name)
    shutil.copy("my_mnist_run/model.ckpt", "my_mnist_run/pretrained.ckpt")
    write_folder(tmp_path / "photos", 2, ("cat", "dog"))
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
        exec(compile(snippet, page.name, "exec"), names)
    assert len(names) > 1


def test_every_training_command_composes():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = re.findall(r"-m lightning_modules\.train([^`\n]*)", text)
    assert len(commands) > 20
    for command in commands:
        words = [
            word for word in shlex.split(command, comments=True) if word not in ("-m", "--help")
        ]
        overrides = OverridesParser.create().parse_overrides(words)
        single = [word for word, parsed in zip(words, overrides) if not parsed.is_sweep_override()]
        config = compose(*single)
        for swept in (parsed.key_or_group for parsed in overrides if parsed.is_sweep_override()):
            assert swept.split(".")[0] in config


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_api_reference_is_current():
    assert (
        runpy.run_path(str(ROOT / "docs" / "make_api.py"))["render"]()
        == (ROOT / "docs" / "api.md").read_text()
    )
