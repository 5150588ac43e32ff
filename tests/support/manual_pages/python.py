from checkpoints import load
from compare import assert_same
from manual_inputs import model, run_average
from oracle import average_states


def check(names):
    states = [model(seed).state_dict() for seed in range(5, 10)]
    weights = [0.9 * 0.9 * 0.9 * 0.9, 0.9 * 0.9 * 0.9, 0.9 * 0.9, 0.9, 1]
    assert_same(names["model"].state_dict(), average_states(states, weights))
    assert_same(load("soup"), average_states(states, weights))
    assert_same(names["reloaded"].state_dict(), average_states(states[-2:], weights[-2:]))
    assert_same(names["norm"], average_states(states[-2:], [1, 3])["model.norm.weight"])
    assert_same(names["rows"], run_average(last=1)["lm_head.weight"][:100])
