import math
import time

import pytest
import torch
import torch.nn.functional as F

import tensorstore_fmt as tsf
from loops.metrics import Accumulators, Accuracy, BinaryAccuracy, Recorder, TopKAccuracy

SCORES = torch.tensor([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2], [0.2, 0.3, 0.5], [0.6, 0.3, 0.1]])
LABELS = torch.tensor([1, 1, 2, 2])


def counts(metric, predictions, targets):
    return tuple(map(int, metric.counts(predictions, targets)))


@pytest.mark.parametrize(
    "labels", [LABELS, LABELS[:, None], F.one_hot(LABELS), F.one_hot(LABELS).bool(), LABELS.float()]
)
def test_accuracy_takes_indices_or_one_hot_labels(labels):
    assert counts(Accuracy(), SCORES, labels) == (2, 4)


@pytest.mark.parametrize(("k", "correct"), [(1, 2), (2, 3), (3, 4), (50, 4)])
def test_top_k_is_clamped_to_the_number_of_classes(k, correct):
    assert counts(TopKAccuracy(k), SCORES, LABELS) == (correct, 4)


def test_token_accuracy_takes_the_class_axis_and_leaves_padding_out():
    scores, labels = SCORES.view(2, 2, 3), torch.tensor([[1, 1], [2, -100]])
    assert counts(Accuracy(axis=-1), scores, labels) == (2, 3)
    assert counts(Accuracy(), scores.transpose(1, 2), labels) == (2, 3)
    assert counts(TopKAccuracy(2, axis=-1), scores, labels) == (3, 3)
    with pytest.raises(ValueError, match="Set `axis`"):
        Accuracy().counts(scores, labels)


def test_binary_accuracy_counts_the_threshold_itself_as_positive():
    logits, labels = torch.tensor([[-1.0], [0.0], [0.3], [2.0]]), torch.tensor([0, 1, 1, 0])
    assert counts(BinaryAccuracy(), logits, labels) == (3, 4)
    assert counts(BinaryAccuracy(0.5), logits, labels) == (1, 4)
    with pytest.raises(ValueError, match="one prediction for each target"):
        BinaryAccuracy().counts(SCORES, LABELS)
    with pytest.raises(ValueError, match="Use BinaryAccuracy"):
        Accuracy().counts(logits, labels)


def test_keys_do_not_mix_and_empty_gives_nan():
    totals = Accumulators({"accuracy": Accuracy()})
    totals.update("training", SCORES[:1], LABELS[:1])
    totals.update("training", SCORES[1:], LABELS[1:])
    totals.update("validation", SCORES[:1], LABELS[:1])
    assert totals.compute("training") == {"accuracy": 0.5}
    totals.reset("training")
    assert math.isnan(totals.compute("training")["accuracy"])
    assert totals.compute("validation") == {"accuracy": 1.0}


def test_a_function_is_averaged_by_batch_size():
    totals = Accumulators({"error": F.l1_loss})
    totals.update("training", torch.tensor([8.0]), torch.zeros(1))
    totals.update("training", torch.ones(3), torch.zeros(3))
    assert totals.compute("training") == {"error": 11 / 4}


def test_an_update_reads_no_value_on_the_host():
    totals = Accumulators({"a": Accuracy(), "k": TopKAccuracy(2), "f": F.cross_entropy})
    for _ in range(2):
        totals.update("training", SCORES.to("meta"), LABELS.to("meta"))
    with pytest.raises(RuntimeError, match="meta"):
        totals.compute("training")


def every_kind():
    import torchmetrics as tm

    classes = {"task": "multiclass", "num_classes": 3}
    return Accumulators(
        {
            "accuracy": Accuracy(),
            "entropy": F.cross_entropy,
            "auroc": tm.AUROC(**classes),
            "recall": tm.Recall(**classes, average=None),
            "more": tm.MetricCollection({"f1": tm.F1Score(**classes, average="macro")}),
        }
    )


def batches():
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(40, 3, generator=generator).softmax(1)
    return scores, torch.randint(3, (40,), generator=generator)


def test_torchmetrics_objects_agree_with_scikit_learn():
    from sklearn import metrics

    scores, labels = batches()
    totals = every_kind()
    assert all(map(math.isnan, totals.compute("validation").values()))
    for part in zip(scores.split(7), labels.split(7), strict=True):
        totals.update("validation", *part)
    totals.update("training", SCORES, LABELS)
    recalls = metrics.recall_score(labels, scores.argmax(1), average=None)
    assert totals.compute("validation") == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, scores.argmax(1)),
            "entropy": F.cross_entropy(scores, labels).item(),
            "auroc": metrics.roc_auc_score(labels, scores, multi_class="ovr"),
            "more/f1": metrics.f1_score(labels, scores.argmax(1), average="macro"),
        }
        | {f"recall/{index}": recall for index, recall in enumerate(recalls)}
    )


def test_totals_survive_a_snapshot_and_the_merging_of_ranks():
    scores, labels = batches()
    whole, resumed, other_rank, merged = (every_kind() for _ in range(4))
    whole.update("training", scores[:25], labels[:25])
    state = tsf.loads(tsf.dumps(whole.state_dict()))
    resumed.load_state_dict(state)
    for totals in (whole, resumed, other_rank):
        totals.update("training", scores[25:], labels[25:])
    merged.load_state_dict(state)
    merged._load_sum([merged.state_dict(), other_rank.state_dict()])
    assert resumed.compute("training") == merged.compute("training") == whole.compute("training")


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="The metric 'accuracy' is <class"):
        Accumulators({"accuracy": Accuracy})
    with pytest.raises(ValueError, match="need predictions"):
        Accumulators({"accuracy": Accuracy()}).update("training", None, None)


def test_a_record_has_a_name_a_timestamp_a_value_and_a_unit():
    recorder, before = Recorder(limit=11), time.time()
    for value in range(-5, 11):
        recorder.record("step", value, "ms")
    last = recorder.records("step")[-1]
    assert (last.name, last.value, last.unit) == ("step", 10, "ms")
    assert before <= last.timestamp <= time.time()
    assert (recorder.percentile("step", 50), recorder.percentile("step", 90)) == (5, 9)
    assert math.isnan(recorder.percentile("other", 50))
    restored = Recorder()
    restored.load_state_dict(tsf.loads(tsf.dumps(recorder.state_dict())))
    assert restored.records("step") == recorder.records("step")
