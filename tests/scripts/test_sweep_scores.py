"""What a sweep takes for metrics, and its statistics."""

import json
import os
import re

import numpy as np
import pytest
from avgfs.search import output, score_file
from avgfs.search.errors import Failure
from avgfs.search.metrics import Goal, Unclear, choose
from avgfs.search.ranking import Ranking, Result
from scipy import stats

pytestmark = pytest.mark.unsanitized


@pytest.mark.parametrize(
    ("printed", "metrics"),
    [
        ("step=1\nid=3.53 ood=3.59 n=16\n\n", {"id": 3.53, "ood": 3.59, "n": 16}),
        ("12:30:01 eval/loss = 1e-2, acc@5: .5\r\ndone\r\n", {"eval/loss": 0.01, "acc@5": 0.5}),
        ('{"a": [1, true], "b": {"c": 2}, "name": "v3", "ok": true}', {"a": [1, 1], "b.c": 2}),
        ('7\n{\n  "a": 1,\n  "b": [\n    2\n  ]\n}', {"a": 1, "b": [2]}),
        ("{'eval_loss': 0.5, 'epoch': 3.0}", {"eval_loss": 0.5, "epoch": 3}),
        ('{\n  "a": 1,\n  "b": 2\n}\nall done', {"a": 1, "b": 2}),
        ("[1, 2]", {"": [1, 2]}),
        (" -2.5 ", {"": -2.5}),
        ("step 5 of 9 loss 0.3", {"score": 0.3}),
        ("0.5\nUserWarning: leaked 1 semaphore\nDone in 12.5s.", {"": 0.5}),
        ("loss=0.5\r\n 10%|#  | 1/10 [00:01<00:09,  9.1it/s]\r100%|###| 10/10 [00:11<00:00, 1.1s/it]", {"loss": 0.5}),
        ("loss=0.5\nEvaluating: 10it [00:01, 9.1it/s]", {"loss": 0.5}),
        ('{"a": [1, 2]}\n[W1230 02:20:11.1 NCCL.cpp:1250] Warning: no destroy\nbye', {"a": [1, 2]}),
        ("tensor(0.5, device='cuda:0')", {"": 0.5}),
        ("{'a': np.float64(0.5), 'b': array([1.,\n  -inf], dtype=float32)}", {"a": 0.5, "b": [1, -np.inf]}),
        ("ppl=1,234.5 n=1,024", {"ppl": 1234.5, "n": 1024}),
        ("loaded 16 examples in 3 files\nbatch 1 loss 0.4\nmean loss 0.5", {"score": 0.5}),
    ],
)
def test_the_metrics_of_an_output(printed, metrics):
    assert output.from_output(printed) == metrics


@pytest.mark.parametrize(
    "printed",
    [
        *(
            "a=1 b=2",
            "a=1 a=2",
            "loss 3.5 acc 0.7",
            "loss: 3.5 in 12 s",
            "loss 3.5 on 16 examples",
            "3 4",
            "(3.5, 0.7)",
        ),
        *("loss: 0.5\nelapsed: 12.5", "0.5\npeak memory 900 MB", "acc 0,53", "acc=0,53", "right 45/50", "at 12:30"),
    ],
)
def test_output_that_could_mean_several_scores_is_never_guessed_at(printed):
    with pytest.raises(Unclear):
        choose(output.from_output(printed), [Goal(None, True)])


def test_only_a_number_that_stands_alone_passes_for_a_named_metric():
    assert choose(output.from_output("3.5"), [Goal("loss", True)]) == [""]
    for printed in ("acc=3.5", "loss 3.5 on 12", "loss=3.5\nloss=2.5\nmean=3"):
        with pytest.raises(Unclear):
            choose(output.from_output(printed, ["loss"]), [Goal("loss", True)])


def test_a_metric_that_is_asked_for_may_come_on_any_line():
    printed = "** eval **\n  epoch = 3.0\n  eval_loss = 0.5\n{'acc': [1, 0]}\n  speed = 12.1\nsaved 2.5 of 3.5 MB\n"
    found = output.from_output(printed, ["eval_loss", "acc"])
    assert (found["eval_loss"], found["acc"]) == (0.5, [1, 0])


def test_an_earlier_score_does_not_stand_in_for_a_missing_one():
    with pytest.raises(Failure, match="missing"):
        output.from_output("loss 0.4\nloss None")


def test_examples_are_paired_by_id_and_neither_filters_nor_tasks_are_mixed(tmp_path):
    rows = [{"doc_id": n, "filter": name, "acc": n * scale} for n in (10, 2) for name, scale in (("a", 1), ("b", 2))]
    found = score_file.by_example("\n".join(map(json.dumps, rows)))
    assert (found["acc,a"], found["acc,b"]) == ([2, 10], [4, 20]) and "acc" not in found
    for task in ("x", "y"):
        (tmp_path / f"{task}.jsonl").write_text('{"acc": 1}')
    with pytest.raises(Unclear, match=r"x\.jsonl, y\.jsonl"):
        score_file.read_newest(f"{tmp_path}/*.jsonl", set())


def test_named_groups_are_metrics():
    pattern = re.compile(r"^id (?P<id>\S+)|^ood (?P<ood>\S+)", re.MULTILINE)
    assert output.from_pattern(pattern, "id 9\nid 1\nood 2\n", "") == {"id": 1, "ood": 2}


def test_a_score_file_must_be_new_and_json_lines_are_examples(tmp_path):
    pattern, old = f"{tmp_path}/**/*.json*", tmp_path / "old.json"
    old.write_text('{"a": 9}')
    os.utime(old, (2**32, 2**32))
    before = score_file.versions(pattern)
    with pytest.raises(Failure, match="wrote no file"):
        score_file.read_newest(pattern, before)
    (tmp_path / "new.json").write_text(json.dumps({"results": {"task": {"acc,none": 0.5}}}), encoding="utf-8-sig")
    assert score_file.read_newest(pattern, before) == {"results.task.acc,none": 0.5}
    (tmp_path / "new.json").unlink()
    (tmp_path / "new.jsonl").write_text('{"acc": true, "doc": {"n": 3}, "some": 1}\r\n\n{"acc": 0, "doc": {"n": 4}}\n')
    assert score_file.read_newest(pattern, before) == {"acc": [1, 0], "doc.n": [3, 4]}


@pytest.mark.parametrize("minimize", [True, False])
def test_standard_errors_and_ties_are_scipys_paired_ones(minimize):
    random = np.random.default_rng(0)
    difficulty = 1e6 + 50 * random.normal(size=30)
    samples = {f"@{n}": difficulty + random.normal(size=30) + 0.1 * n for n in range(20)}
    results = [Result(view, values.mean(), values=[values.tolist()]) for view, values in samples.items()]
    ranking = Ranking(results, [Goal(None, minimize)], "@7")
    best = (min if minimize else max)(samples, key=lambda view: samples[view].mean())
    assert ranking.winner.view == best
    for result in ranking[1:]:
        test = stats.ttest_rel(samples[result.view], samples[best])
        difference = (samples[result.view] - samples[best]).mean()
        assert result.standard_error == pytest.approx(difference / test.statistic, rel=1e-9)
        assert result.tied == (abs(test.statistic) <= 2)
        gains = (samples["@7"] - samples[result.view]) * (1 if minimize else -1)
        assert (result.gain, result.gain_standard_error) == pytest.approx((gains.mean(), stats.sem(gains)), abs=1e-8)
    assert 0 < sum(result.tied for result in ranking) < 19


def test_the_front_is_what_no_other_beats_on_every_metric():
    points = np.random.default_rng(1).integers(0, 6, size=(60, 3))
    goals = [Goal("a", True), Goal("b", False), Goal("c", True)]
    ranking = Ranking([Result(str(n), row[0], values=row.tolist()) for n, row in enumerate(points)], goals, None)
    losses = points * [1, -1, 1]
    beaten = [((losses <= own).all(axis=1) & (losses < own).any(axis=1)).any() for own in losses]
    assert {int(result.view): not result.pareto for result in ranking} == dict(enumerate(beaten))
