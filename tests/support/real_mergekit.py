"""mergekit itself, as a process that runs one recipe after another, so that its start-up is paid once.

It is installed at first use, in the folder mergekit of the test environment, whose packages it sees but cannot change.
"""

import contextlib
import json
import subprocess
import sys
import sysconfig
from pathlib import Path

PIN = "mergekit==0.1.5"
ENVIRONMENT = Path(sys.prefix, "mergekit")


def install():
    python, stamp = ENVIRONMENT / "bin/python", ENVIRONMENT / PIN
    if not stamp.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", ENVIRONMENT], check=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": ENVIRONMENT}))
        (packages / "test-env.pth").write_text(sysconfig.get_path("purelib") + "\n")
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", PIN], check=True)
        stamp.touch()
    return python


@contextlib.contextmanager
def started(folder):
    """Gives merge(recipe, output), which works in that folder."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([install(), __file__], cwd=folder, **pipes) as worker:

        def merge(recipe, output):
            print(json.dumps([str(recipe), str(output)]), file=worker.stdin, flush=True)
            failure = json.loads(worker.stdout.readline())
            assert not failure, failure

        assert worker.stdout.readline(), "mergekit did not start"
        yield merge


def serve():
    replies, sys.stdout = sys.stdout, sys.stderr
    import traceback

    import yaml
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        (recipe, output), failure = json.loads(line), None
        try:
            configuration = MergeConfiguration.model_validate(yaml.safe_load(Path(recipe).read_bytes()))
            run_merge(configuration, output, MergeOptions(quiet=True, copy_tokenizer=False, write_model_card=False))
        except Exception:
            failure = traceback.format_exc()
        print(json.dumps(failure), file=replies, flush=True)


if __name__ == "__main__":
    serve()
