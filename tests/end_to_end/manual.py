"""Reads the manual's pages as steps that a test can run.

`bash` and `console` blocks give commands, and `console` blocks their output. A command that is meant to fail
ends in `# exits N`. A `yaml` block whose first line is `# NAME.yaml` is that file.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
FIGURE = re.compile(r"\d+\.\d+|\d+(?=%)")
DRIFT = 0.01
"""Training and searches end a little differently on another processor."""


@dataclass(frozen=True)
class Command:
    arguments: list[str]
    code: int
    shown: str
    redirect: str | None

    def confirm(self, code, out, err):
        said = f"lipcheck {shlex.join(self.arguments)}\n{out}{err}"
        assert code == self.code, said
        for excerpt in re.split(r"(?m)^\.\.\.$", self.shown):
            found = re.search(pattern(excerpt), plain(out))
            assert found, f"The manual shows\n{excerpt}\nfor {said}"
            for real, shown in zip(found.groups(), FIGURE.findall(excerpt), strict=True):
                assert is_close(real, shown), f"The manual shows {shown}, not {real}, for {said}"


def is_close(real, shown):
    last_digit = 10.0 ** -len(shown.partition(".")[2])
    return float(real) == pytest.approx(float(shown), rel=DRIFT, abs=last_digit)


def plain(text):
    """Without the wrapping, the rules and the bars, which follow the terminal's width and the digits."""
    return " ".join(re.sub(r"[█░─]+", " ", text).split())


def pattern(excerpt):
    return f"({FIGURE.pattern})".join(map(re.escape, FIGURE.split(plain(excerpt))))


def commands(script):
    script = script.replace("\\\n", " ")
    for entry in re.split(r"(?m)^\$ ", script) if script.startswith("$ ") else script.splitlines():
        line, _, shown = entry.partition("\n")
        if line.startswith("lipcheck "):
            words, code = shlex.split(line, comments=True)[1:], re.search(r"# exits (\d)$", line)
            redirect = words[-1] if words[-2:-1] == [">"] else None
            yield Command(words[:-2] if redirect else words, int(code[1]) if code else 0, shown, redirect)


def blocks(page):
    """Each fenced block's language, first line and text."""
    text = page.read_text()
    for block in FENCE.finditer(text):
        body = re.sub(f"(?m)^{block[1]}", "", block[3])
        yield block[2], text.count("\n", 0, block.start(3)) + 1, body


def follow(page, folder, run_lipcheck, run_python):
    """Does what the page says. `run_lipcheck` returns the exit code, stdout and stderr."""
    for language, line, body in blocks(page):
        if language in ("bash", "console"):
            for command in commands(body):
                code, out, err = run_lipcheck(command.arguments)
                command.confirm(code, out, err)
                if command.redirect:
                    (folder / command.redirect).write_text(out)
        elif language == "python":
            run_python("\n" * (line - 1) + body)
        elif language == "yaml":
            assert yaml.safe_load(body)
            if name := re.match(r"# (\S+\.yaml)\n", body):
                (folder / name[1]).write_text(body)
