"""What holds for every page of the manual. Examples that need a server or a model are run beside those tests."""

import re
import shlex
from pathlib import Path

import pytest

from tests.deploy.commands import parse

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


COMMANDS = [
    shlex.split(line.replace("scripts/demo.sh", "boxsieve demo").removesuffix("&"), comments=True)
    for page in (README, *DOCS)
    for block in blocks(page, "sh")
    for line in block.splitlines()
    if line.startswith(("boxsieve ", "scripts/demo.sh"))
]


@pytest.mark.parametrize("page", ["docs/operators.md", "docs/architecture.md"])
def test_the_library_examples_run(page):
    examples = [each for each in blocks(ROOT / page, "python") if "boxsieve.client" not in each]
    assert examples
    for example in examples:
        exec(example, {})


@pytest.mark.parametrize("words", COMMANDS, ids=shlex.join)
def test_every_command_parses(words):
    parse(words)


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *DOCS], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/(\S+\.md)\)", prose(README).split("\n## Manual\n")[1])
    assert sorted(listed) == [page.name for page in DOCS]
