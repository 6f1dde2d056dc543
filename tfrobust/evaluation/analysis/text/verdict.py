"""Selects the model to ship, and states the decision and its evidence in sentences."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

from tfrobust.core.errors import format_list
from tfrobust.evaluation.analysis.ranking import drop_argmax_accuracy
from tfrobust.evaluation.analysis.records import ModelSummary, Ranking, RequirementResult
from tfrobust.evaluation.analysis.text.formatting import format_change, format_interval, format_metric, format_percent
from tfrobust.evaluation.catalog import get_metric

_MAX_HEADLINE_TIE_COUNT = 2
_MAX_REASON_COUNT = 2
_HINTS = {
    "at_chance": "Check that it is trained, and check its pixel range and class order.",
    "weak_class": "If that is acceptable, add --allow_weak_classes.",
    "training_data": "Evaluate it on held-out images.",
}


def format_model_names(names: Sequence[str]) -> str:
    """Joins the first few `names`, and counts the remainder."""
    return format_list(names, 4)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verdict:
    """The decision that follows from a ranking and the gate.

    Attributes:
        candidates: Names of the models that are eligible to rank first, from best to worst.
        incomparable_reason: Why the models cannot be compared on the ranking metric, if they cannot.
    """

    models: Mapping[str, ModelSummary]
    ranking: Ranking
    candidates: Sequence[str]
    incomparable_reason: str | None = None
    baseline: str | None = None
    requirement_results: Sequence[RequirementResult] = ()

    @functools.cached_property
    def failing_names(self) -> list[str]:
        """The models that do not meet a requirement."""
        return list(dict.fromkeys(result.model_name for result in self.requirement_results if not result.is_met))

    def select_models(self) -> list[str]:
        """Returns the best candidate that meets the requirements, followed by those that also do and tie with it.

        The baseline is not gated, so it is selected only if it ranks first.
        """
        passing_names = [
            name
            for name in self.candidates
            if name not in self.failing_names and (name == self.ranking.best_model or name != self.baseline)
        ]
        if not passing_names:
            return []
        tied_names = next((group for group in self.ranking.ties if passing_names[0] in group), passing_names[:1])
        return [name for name in passing_names if name in tied_names]

    def list_sentences(self, class_findings: Sequence[str] = ()) -> list[str]:
        """Returns the recommendation, `class_findings`, the trade-offs, and the models that cannot be recommended."""
        return [
            *self._describe_recommendation(),
            *class_findings,
            *self._describe_trade_offs(),
            *self._describe_baseline_changes(),
            *self._describe_validity_issues(),
            *self._describe_exclusions(),
        ]

    def compare_with_nakajima_rule(self) -> list[str]:
        """Returns sentences on whether Nakajima's rule agrees with the ranking, or none if they cannot be compared."""
        measured_order = [name for name in self.candidates if name in self.ranking.nakajima_order]
        nakajima_order = [name for name in self.ranking.nakajima_order if name in measured_order]
        if len(measured_order) < 2 or self.ranking.metric_key == "coverage_cv":
            return []
        subject = "Nakajima's rule, which prefers the smallest σ/μ,"
        if nakajima_order == measured_order:
            return [f"{subject} gives the same order as the ranking."]
        if nakajima_order[0] == measured_order[0]:
            return [f"{subject} also selects {nakajima_order[0]}, but orders the other models differently."]
        return [
            f"{subject} disagrees with the ranking: it selects {nakajima_order[0]}.",
            "σ/μ is a proxy, and in tfrobust's study it did not reliably predict robustness, even within one "
            "architecture. The verdict follows the measured metrics.",
        ]

    def _format_value(self, name: str, key: str, *, with_interval: bool = False) -> str:
        estimate = self.models[name].get_comparable_metric(key)
        assert estimate
        text = format_metric(estimate.value, key)
        if with_interval and estimate.low < estimate.high:
            text += f" (95% confidence interval {format_interval(estimate, key)})"
        return text

    def _describe_recommendation(self) -> Iterator[str]:
        best_model = self.ranking.best_model
        key = self.ranking.metric_key
        label = get_metric(key).label
        if best_model is None:
            if self.incomparable_reason:
                yield f"No model can be recommended. {self.incomparable_reason}"
            elif any(model.status == "ok" for model in self.models.values()):
                yield f"No model can be recommended: no trusted model has a valid {label}."
            else:
                yield "No model can be recommended."
            return
        value = self._format_value(best_model, key, with_interval=True)
        is_failing = best_model in self.failing_names
        shared_values = self.ranking.shared_values
        tied_names: list[str] = next((group[1:] for group in self.ranking.ties if group[0] == best_model), [])
        if is_failing:
            yield f"{best_model} ranks first but fails the requirements."
        if len(self.candidates) == 1:
            yield f"{best_model} is the only candidate."
            yield f"Its {label} is {value}."
        elif tied_names:
            yield from _describe_tie(best_model, tied_names, label)
            yield f"{best_model} is nominally first, at {value}. Choose among them by size, latency or another metric."
        else:
            if not is_failing:
                yield f"Keep the baseline, {best_model}." if best_model == self.baseline else f"Ship {best_model}."
            runner_up = self.candidates[1]
            if shared_values:
                yield f"Its {label} is {value}, and its lead over {runner_up} is statistically significant."
            else:
                yield (
                    f"It has the best {label}, {value}, and its lead over {runner_up} at "
                    f"{self._format_value(runner_up, key)} is statistically significant."
                )
        if shared_values:
            values = [f"{name} has {format_metric(shared_values.values[name], key)}" for name in self.candidates[:2]]
            yield (
                f"The models were measured on different images. On the {shared_values.image_count:,} that all share, "
                f"{' and '.join(values)}."
            )
        if is_failing and (selected_names := self.select_models()):
            yield f"The best model that meets them is {selected_names[0]}."

    def _describe_trade_offs(self) -> Iterator[str]:
        if (best_model := self.ranking.best_model) is None:
            return
        for key, name in self.ranking.trade_offs.items():
            values = f"{self._format_value(name, key)} against {self._format_value(best_model, key)}"
            yield f"Trade-off: {name} has significantly better {get_metric(key).label}, {values}."
            if key == "accuracy" and self.ranking.break_even is not None:
                fraction = format_percent(self.ranking.break_even)
                yield f"{best_model} makes fewer errors than {name} once more than {fraction} of inputs are corrupted."

    def _describe_baseline_changes(self) -> Iterator[str]:
        name = next((candidate for candidate in self.candidates if candidate != self.baseline), None)
        changes = self.models[name].changes if name else {}
        clauses = []
        for key in drop_argmax_accuracy(dict.fromkeys([self.ranking.metric_key, "accuracy"]), self.ranking.metric_key):
            if key in changes:
                value, low, high = (format_change(number, key) for number in changes[key])
                clauses.append(f"{get_metric(key).label} by {value} ({low} to {high})")
        if clauses:
            yield f"Compared with the baseline {self.baseline}, {name} changes {' and '.join(clauses)}."

    def _describe_validity_issues(self) -> Iterator[str]:
        """Yields a sentence for each issue, or one example and a list of models for a kind with many issues."""
        sentences_by_kind = collections.defaultdict(list)
        for name, model in self.models.items():
            for issue in model.validity_issues:
                if not issue.metrics:
                    sentence = f"{name} is not trusted: {issue.reason}. {_HINTS.get(issue.kind, '')}".strip()
                elif invalid_keys := [key for key in issue.metrics if key in model.metrics]:
                    sentence = f"{name} cannot be ranked or gated on {format_list(invalid_keys)}: {issue.reason}."
                else:
                    continue
                sentences_by_kind[issue.kind].append((name, sentence))
        for sentences in sentences_by_kind.values():
            example_count = len(sentences) if len(sentences) <= _MAX_REASON_COUNT else 1
            yield from (sentence for _, sentence in sentences[:example_count])
            if remaining_names := [name for name, _ in sentences[example_count:]]:
                yield f"The same kind of issue applies to {format_model_names(remaining_names)}."

    def _describe_exclusions(self) -> Iterator[str]:
        key = self.ranking.metric_key
        if names := [name for name, model in self.models.items() if model.status == "ok" and key not in model.metrics]:
            label = get_metric(key).label
            yield f"The {label} was not measured for {format_model_names(names)}, which cannot rank first."
        if names := [name for name, model in self.models.items() if model.status == "not_finite"]:
            yield f"Not ranked because of NaN or infinite outputs: {format_model_names(names)}."
        for name, model in self.models.items():
            if model.failure:
                yield f"The evaluation of {name} failed, so it is not ranked: {model.failure}"
        if self.failing_names:
            yield f"The requirements are not met by {format_model_names(self.failing_names)}."


def _describe_tie(best_model: str, tied_names: Sequence[str], metric_label: str) -> Iterator[str]:
    subject = f"difference in {metric_label} between {best_model} and"
    if len(tied_names) <= _MAX_HEADLINE_TIE_COUNT:
        yield f"It is a tie: the {subject} {' or '.join(tied_names)} is not statistically significant."
    else:
        yield f"It is a tie between {len(tied_names) + 1} models."
        yield f"The {subject} {format_model_names(tied_names)} is not statistically significant."
