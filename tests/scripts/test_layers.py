"""The layer check passes a tree that keeps the rule, and names each planted violation."""

import subprocess
from pathlib import Path

import pytest

LAYERS = Path(__file__).parents[1] / "layers"
SOUND = {
    "core/base/low.h": "int low(void);",
    "core/base/low_private.h": "",
    "core/base/low.c": '#include "core/base/low_private.h"\nint low(void) { return 1; }',
    "checkpoint/format/dcp/dcp.c": "int dcp(void) { return 2; }",
    "checkpoint/format/table.c": "int dcp(void); int table(void) { return dcp(); }",
    "flow/view/high.h": "int high(void);",
    "flow/view/high.c": '#include "core/base/low.h"\nint high(void) { return low(); }',
    "front/cli/stop.c": "#include <stdlib.h>\nvoid stop(void) { exit(1); }",
}


def check(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    for path in folder.rglob("*.c"):
        subprocess.run(["cc", "-I", folder, "-c", path, "-o", path.with_suffix(".o")], check=True)
    return subprocess.run([LAYERS, folder, folder], capture_output=True, text=True)


def test_a_sound_tree_passes(tmp_path):
    result = check(tmp_path, SOUND)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("core/io/planted.h", '#include "flow/view/high.h"', "includes flow/view/high.h"),
        ("core/io/planted.h", '#include "../../flow/view/high.h"', "includes flow/view/high.h"),
        ("flow/view/planted.h", '#include "core/base/low_private.h"', "private"),
        ("core/io/planted.c", "int high(void); int planted(void) { return high(); }", "uses high"),
        ("checkpoint/format/nemo/planted.c", "int dcp(void); int planted(void) { return dcp(); }", "uses dcp"),
        ("checkpoint/format/planted.c", "int dcp(void); int planted(void) { return dcp(); }", "uses dcp"),
        ("flow/other/planted.h", "", "not listed"),
        ("flow/view/planted.c", "#include <stdlib.h>\nvoid planted(void) { exit(1); }", "uses exit"),
        ("flow/view/planted.c", '#include <stdio.h>\nvoid planted(void) { fputs("no", stderr); }', "uses stderr"),
    ],
)
def test_a_planted_violation_is_named(tmp_path, name, text, says):
    result = check(tmp_path, SOUND | {name: text})
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert name in line and says in line
