"""The manual's commands and Python run as written, its options exist, and its links lead somewhere."""

import re
import shutil
import sys

import pytest
import torch

from lipcheck.cli import run
from tests.end_to_end.manual import FENCE, FIGURE, PAGES, ROOT, TUTORIAL, Command, blocks, commands, follow

FIRST_READ = {ROOT / "README.md", TUTORIAL, ROOT / "docs/recipes.md"}
COMMANDS = ["estimate", "check", "verify", "profile", "certify", "normalize", "finetune", "implicit", "init"]
FLAG = re.compile(r"(?<![\w#-])--[a-z][a-z-]+")
OTHER_PROGRAMS_FLAGS = {"--all", "--nnodes", "--nproc-per-node"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield tmp_path


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page in FIRST_READ else pytest.mark.slow)
        for page in PAGES
    ],
)
def test_the_examples_run(page, folder, capsys):
    namespace = {"__name__": "__main__"}

    def run_python(source):
        """A block that defines tests is a recipe for pytest, so they are called."""
        exec(compile(source, page, "exec"), namespace)
        for name in [name for name in namespace if name.startswith("test_")]:
            namespace.pop(name)()
        capsys.readouterr()

    if page != TUTORIAL:
        for name in ("sample_models", "configs"):
            shutil.copytree(ROOT / name, folder / name)
    follow(page, folder, lambda arguments: (run(arguments), *capsys.readouterr()), run_python)


@pytest.mark.parametrize(
    ("code", "out"),
    [
        (1, "at most 8.79, 24%"),
        (0, "at most 8.98, 24%"),
        (0, "at least 8.79, 24%"),
        (0, "at most 8.79, 27%"),
    ],
)
def test_output_unlike_the_manuals_is_noticed(code, out):
    command = Command(["estimate"], 0, "...\nat most 8.80, 24% ███\n...\n", None)
    command.confirm(0, "It is at\nmost 8.79, 25% ████", "")
    with pytest.raises(AssertionError):
        command.confirm(code, out, "")


def test_the_tutorials_prose_quotes_only_figures_that_are_checked():
    shown = " ".join(body for language, _, body in blocks(TUTORIAL) if language == "console")
    quoted = re.findall(r"\d+\.\d{3,}", FENCE.sub("", TUTORIAL.read_text()))
    assert set(quoted) <= set(FIGURE.findall(shown))


def test_the_manual_shows_every_command():
    shown = {
        command.arguments[0]
        for page in PAGES
        for language, _, body in blocks(page)
        if language in ("bash", "console")
        for command in commands(body)
    }
    assert shown >= set(COMMANDS)


def test_the_manual_names_every_option_and_no_other(capsys):
    for arguments in [[], *([name] for name in COMMANDS)]:
        assert run([*arguments, "--help"]) == 0
    offered = set(FLAG.findall(capsys.readouterr().out))
    named = {flag for page in PAGES for flag in FLAG.findall(page.read_text())}
    assert named - offered <= OTHER_PROGRAMS_FLAGS
    assert {flag for flag in offered - named if not flag.startswith("--no-")} <= {"--output"}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "sample_models/README.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(
        r"\]\((?!https?:)([^)\s]+)\)", re.sub("`.*?`", "", FENCE.sub("", page.read_text()))
    ):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", linked.read_text()).lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], target
