import contextlib
import itertools
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("compare", "driver")

import driver  # noqa: E402
from slow_storage import SlowStorage  # noqa: E402

os.environ.setdefault("AVGFS_LIBRARY", str(driver.AVGFS.with_name("libavgfs.so.0")))
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
# The models are tiny, and spinning OpenMP threads would starve the daemon on a small machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")

SANITIZER_LOGS = pytest.StashKey[Path]()


def pytest_collection_modifyitems(config, items):
    if driver.SANITIZED:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("unsanitized")])
        items[:] = [item for item in items if not item.get_closest_marker("unsanitized")]


@pytest.fixture(scope="session", autouse=True)
def sanitizer_logs(pytestconfig, tmp_path_factory):
    """A daemon has no stderr, so sanitizers report to files."""
    folder = pytestconfig.stash[SANITIZER_LOGS] = tmp_path_factory.mktemp("sanitizer")
    for name in ("ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS"):
        # Status 1, the default, would pass for a refusal.
        settings = f"log_path={folder}/report:exitcode=99:allocator_may_return_null=1:print_stacktrace=1"
        os.environ[name] = f"{settings}:{os.environ.get(name, '')}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Looks for reports after all fixtures have unmounted, those shared by a module too."""
    yield
    folder = item.config.stash.get(SANITIZER_LOGS, None)
    reports = ""
    for path in list(folder.glob("report.*")) if folder else []:
        reports += path.read_text(errors="replace")
        path.unlink()
    if reports:
        pytest.fail(reports, pytrace=False)


@pytest.fixture
def mountpoints(tmp_path_factory):
    """Fresh paths that do not exist yet, outside tmp_path so that tmp_path itself can be a run folder."""
    folder = tmp_path_factory.mktemp("mounts")
    return (folder / f"mnt{number}" for number in itertools.count())


@pytest.fixture
def slow_storage():
    """slow_storage(folder, ms=0, ...) gives a SlowStorage that lasts until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(SlowStorage(*args, **options))


@pytest.fixture
def mount(mountpoints, tmp_path):
    """mount(*args, at=None, **options of driver.run) gives a driver.Mount that lasts until the test ends."""
    with contextlib.ExitStack() as mounts:
        yield lambda *args, at=None, **options: mounts.enter_context(
            driver.Mount(*args, at=at or next(mountpoints), **options)
        )


@pytest.fixture
def refused(mountpoints):
    """refused(*args, says=[...], status=1) checks that mounting fails with those words, and returns the message."""

    def check(*args, says=(), status=1, **options):
        __tracebackhide__ = True
        point = next(mountpoints)
        try:
            message = driver.run(*args, point, status=status, **options).stderr
            assert not driver.is_mounted(point)
        finally:
            if driver.is_mounted(point):
                driver.detach(point)
        assert message.strip(), "refused without a message"
        for words in says if isinstance(says, list | tuple) else [says]:
            assert str(words) in message
        return message

    return check
