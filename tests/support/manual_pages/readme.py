from checkpoints import load
from compare import assert_same
from hf_models import TOKENS, tiny_model
from manual_inputs import model, run_average
from oracle import average_states


def prepare(names):
    names.update(model=tiny_model(0), evaluate=lambda model: model(TOKENS, labels=TOKENS).loss.item())


def check(names):
    states, weights = [model(seed).state_dict() for seed in (7, 8, 9)], [0.9 * 0.9, 0.9, 1]
    assert_same(names["model"].state_dict(), average_states(states, weights))
    assert_same(load("soup"), run_average(last=2))
