"""Finds the examples of the manual, and runs them.

Every block of README.md, CHANGELOG.md, docs/ and man/ is an example. A page's examples run in order, in one folder.

| Block                                            | What happens to it                          |
| ```sh, an indented block, or .nf in a man page   | bash runs it                                |
| ```console                                       | bash runs the lines that start with "$ "    |
| ```python                                        | It runs with the names of the earlier ones  |
| ```json, or a man page's block that starts {     | It is parsed, and planned if it is a recipe |
| ```yaml                                          | It is saved as merge.yml, and planned       |
| ```text, or a man page's SYNOPSIS                | Nothing; a text block may hold no command   |

A comment on the line above a block changes that: <!-- example: WORDS --> or, in a man page, .\\" example: WORDS.
WORDS is a language, "not run, REASON", or "opt-in, REASON".
"""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from driver import REPOSITORY, run

PAGES = sorted(page for pattern in ("*.md", "docs/**/*.md", "man/*") for page in REPOSITORY.glob(pattern))
MARKDOWN_BLOCK = re.compile(
    r"^(?P<indent> *)```(?P<language>\w*).*\n(?P<fenced>(?s:.*?))^ *```|(?<=\n\n)(?P<indented>(?: {4}.*\n\n*)+)", re.M
)
MAN_BLOCK = re.compile(r"^\.(?:nf|EX)\n(.*?)^\.(?:fi|EE)", re.M | re.S)
DIRECTIVE = re.compile(r'(?:<!--|\.\\") example: (.*?)(?: -->)?\s*\Z')
ROFF_ESCAPES = {"-": "-", "e": "\\", "\\": "\\", "&": "", "(aq": "'", "(dq": '"', "(ti": "~", "(ha": "^"}


@dataclass
class Example:
    place: str
    language: str
    code: str
    when: str = "always"


def _example(page, before, language, code):
    place = f"{page.name}:{before.count(chr(10)) + 1}"
    directive = DIRECTIVE.search(before)
    words, _, reason = directive[1].partition(", ") if directive else (language, "", "")
    if words in ("not run", "opt-in"):
        assert reason, f"{place}: give the reason"
        return Example(place, language, code, words)
    assert words in RUNNERS, f"{place}: name the block's language, one of {list(RUNNERS)}; see {__file__}"
    return Example(place, words, code)


def _markdown_blocks(text):
    for block in MARKDOWN_BLOCK.finditer(text):
        if block["indented"]:
            yield text[: block.start()], "sh", re.sub(r"(?m)^ {4}", "", block["indented"])
        else:
            yield text[: block.start()], block["language"], re.sub(f"(?m)^{block['indent']}", "", block["fenced"])


def _man_blocks(text):
    for block in MAN_BLOCK.finditer(text):
        before = text[: block.start()]
        if re.findall(r"(?m)^\.SH (.*)", before)[-1] != "SYNOPSIS":
            code = re.sub(r"\\(f[BIRP]|\(..|.)", lambda escape: ROFF_ESCAPES.get(escape[1], ""), block[1])
            yield before, "json" if code.startswith("{") else "sh", code


def examples(page):
    blocks = _markdown_blocks if page.suffix == ".md" else _man_blocks
    return [_example(page, *block) for block in blocks(page.read_text())]


def run_shell(code, names):
    code = re.sub(r"(?<![\w./])/runs/", f"{Path.cwd()}/runs/", code)
    subprocess.run(["bash", "-eo", "pipefail", "-c", code], stdin=subprocess.DEVNULL, check=True)


def run_console(code, names):
    commands = re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)", code)
    assert commands
    run_shell("\n".join(commands), names)


def run_json(code, names):
    if "sources" in json.loads(code):
        Path("example.json").write_text(code)
        run("plan", "example.json")


def run_yaml(code, names):
    Path("merge.yml").write_text(code)
    run("plan", "merge.yml")


def run_text(code, names):
    assert not re.search(r"(?m)^(\$ |avgfs[\w-]* )", code), "a command belongs in a sh or console block"


RUNNERS = {
    "sh": run_shell,
    "console": run_console,
    "python": exec,
    "json": run_json,
    "yaml": run_yaml,
    "text": run_text,
}
