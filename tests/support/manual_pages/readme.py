from checkpoints import load
from compare import assert_same
from manual_inputs import run_average


def check(names):
    assert_same(load("soup"), run_average(last=2))
