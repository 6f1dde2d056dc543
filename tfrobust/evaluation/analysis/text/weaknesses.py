"""Describes the main weaknesses of a model."""

from collections.abc import Iterator

from tfrobust.evaluation.analysis.records import ModelSummary
from tfrobust.evaluation.analysis.text.formatting import format_count, format_percent
from tfrobust.evaluation.catalog import split_key
from tfrobust.metrics.validity import MIN_WEAK_CLASS_SIZE, get_class_name

_MIN_OVERCONFIDENCE = 0.03


def _describe_lowest_recall(model: ModelSummary) -> str:
    lowest = model.class_recalls[0]
    if lowest.correct_count == lowest.image_count:
        image_count = sum(recall.image_count for recall in model.class_recalls)
        return f"No misclassification in {format_count(image_count, 'image')}, so every class has 100% recall."
    recall_text = f"{format_percent(lowest.value)} ({lowest.correct_count:,} of {lowest.image_count:,})"
    tied_count = sum(recall.value == lowest.value for recall in model.class_recalls)
    if tied_count > 1 and lowest.image_count < MIN_WEAK_CLASS_SIZE:
        return (
            f"Lowest recall: {recall_text}, in {tied_count:,} classes such as {lowest.name}. They have too few images "
            "to tell which are weak."
        )
    errors = [cell for cell in model.confusion_counts if cell.label == lowest.class_index != cell.predicted]
    predicted_name = get_class_name(model.class_names, max(errors, key=lambda cell: cell.image_count).predicted)
    return f"Lowest recall: class {lowest.name}, {recall_text}. Most frequent misclassification: {predicted_name}."


def _describe_highest_miss_rate(model: ModelSummary) -> Iterator[str]:
    rates = {key: estimate.value for key, estimate in model.metrics.items() if split_key(key)[1] == "miss_rate"}
    if any(rates.values()):
        key = max(rates, key=rates.__getitem__)
        yield (
            f"Highest miss rate as exported: class {split_key(key)[0]}, {format_percent(rates[key])} accepted with "
            "another label. The recalls and accuracies are those of the argmax, without abstention."
        )


def _describe_worst_corruption(model: ModelSummary) -> Iterator[str]:
    summaries = model.details.get("corruptions", {}).get("by_kind", {})
    accuracies = {kind: summary["accuracy"]["value"] for kind, summary in summaries.items() if summary["images"]}
    if accuracies:
        kind = min(accuracies, key=accuracies.__getitem__)
        yield (
            f"Worst corruption: {kind.replace('_', ' ')}, {format_percent(accuracies[kind])} accuracy on "
            f"{format_count(summaries[kind]['images'], 'image')}, against "
            f"{format_percent(model.metrics['accuracy'].value)} on clean images."
        )


def _describe_recall_under_corruption(model: ModelSummary) -> Iterator[str]:
    if loss := model.details.get("corruptions", {}).get("largest_recall_loss"):
        yield (
            f"Largest loss of recall under corruption: class {get_class_name(model.class_names, loss['class_index'])} "
            f"under {loss['kind'].replace('_', ' ')}, {format_percent(loss['recall'])} against "
            f"{format_percent(loss['clean_recall'])} on the same {format_count(loss['image_count'], 'clean image')}."
        )


def _describe_ood_detection(model: ModelSummary) -> str:
    if rate := model.metrics.get("ood_fpr95"):
        return f"OOD false positive rate: {format_percent(rate.value)} at 95% in-distribution acceptance."
    return "Out-of-distribution detection was not measured: see --ood."


def _describe_overconfidence(model: ModelSummary) -> Iterator[str]:
    confidence = model.metrics["mean_confidence"].value
    accuracy = model.metrics["accuracy"]
    if confidence > max(accuracy.high, accuracy.value + _MIN_OVERCONFIDENCE):
        yield (
            f"Overconfidence: {format_percent(confidence)} mean confidence, against "
            f"{format_percent(accuracy.value)} accuracy."
        )


def describe_weaknesses(model: ModelSummary) -> list[str]:
    """Returns sentences on the weakest class, worst corruptions, OOD detection and overconfidence of `model`."""
    return [
        *_describe_highest_miss_rate(model),
        _describe_lowest_recall(model),
        *_describe_worst_corruption(model),
        *_describe_recall_under_corruption(model),
        _describe_ood_detection(model),
        *_describe_overconfidence(model),
    ]
