"""Every example in the README and docs/ runs, a page at a time, in a folder where the demo has run.

A Python block runs unless it is marked as a file to write, or as an excerpt of an example that other tests run.
"""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from otel_callreceipt.core.events import KINDS
from otel_callreceipt.core.policy import Policy
from otel_callreceipt.core.receipt import REASONS
from otel_callreceipt.core.settings import load_settings
from tests.attribute_table import PAGE, rewritten
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:^ *<!-- (from|file:) (\S+) -->\n)?^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
RUNNER = """
import ast, asyncio, inspect, sys
code = compile(sys.stdin.read(), sys.argv[1], "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
result = eval(code, globals())
if inspect.iscoroutine(result):
    asyncio.run(result)
"""


def environment(folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "XDG_STATE_HOME": str(folder / "state")}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    variables = {name: value for name, value in environment(folder).items() if not name.startswith("CALLRECEIPT_")}
    subprocess.run(["callreceipt", "demo"], cwd=folder, env=variables, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, demo, tmp_path):
    shutil.copytree(demo, tmp_path, dirs_exist_ok=True)
    options = {"env": environment(tmp_path), "capture_output": True, "text": True, "timeout": 120}
    program, commands = [], []
    for marker, name, language, indented in BLOCK.findall(page.read_text()):
        text = textwrap.dedent(indented)
        if marker == "from":
            assert _lines(text) in _lines((ROOT / name).read_text()), f"not an excerpt of {name}:\n{text}"
        elif marker:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        elif language == "python":
            program.append(text)
        elif language == "toml":
            Path("callreceipt.toml").write_text(text)
            load_settings()
        elif language == "console":
            commands += re.findall(r"^\$ ((?:callreceipt|pytest).*)", text.replace("\\\n", ""), re.MULTILINE)
    result = subprocess.run([sys.executable, "-c", RUNNER, page.name], input="\n".join(program), **options)
    assert result.returncode == 0, result.stderr
    for command in commands:
        result = subprocess.run(command, shell=True, **options)
        decided = (0, 1, 3) if re.match("callreceipt (gate|report|calibrate)", command) else (0,)
        assert result.returncode in decided and "Traceback" not in result.stderr, (
            command,
            result.stdout,
            result.stderr,
        )


def _lines(text):
    return "\n".join(line.strip() for line in text.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_attribute_table_is_the_registry():
    assert PAGE.read_text() == rewritten(), "run: python -m tests.attribute_table"


def test_every_event_policy_key_and_reason_is_documented():
    text = (ROOT / "docs/gates.md").read_text() + (ROOT / "docs/events.md").read_text()
    assert [word for word in (*KINDS, *Policy.model_fields, *REASONS) if f"`{word}`" not in text] == []
