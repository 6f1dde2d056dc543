"""The options of `check`, validated against the catalog of checks and metrics."""

import dataclasses
from collections.abc import Iterable

from tfrobust.config.check import CheckConfig
from tfrobust.config.options import reuse_option
from tfrobust.core.errors import InputError, create_unknown_name_error
from tfrobust.core.parsers import make_choice_parser, make_list_parser
from tfrobust.data.class_names import normalize_class_name
from tfrobust.evaluation.analysis.requirement import Requirement, read_requirements
from tfrobust.evaluation.catalog import CHECKS, get_check_name, split_key
from tfrobust.evaluation.metric_key import parse_base_key


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationConfig(CheckConfig):
    """A `CheckConfig` with valid check names, metric keys and requirements. `baseline` is a model's name."""

    checks: tuple[str, ...] | None = reuse_option(
        CheckConfig, "checks", parse=make_list_parser(make_choice_parser(CHECKS))
    )
    rank_by: str | None = reuse_option(CheckConfig, "rank_by", parse=parse_base_key)
    require: tuple[Requirement, ...] = reuse_option(CheckConfig, "require", parse=read_requirements)

    def __post_init__(self) -> None:
        super().__post_init__()
        for requirement in self.require:
            if requirement.metric_key.is_change and self.baseline is None:
                raise InputError(f"The requirement {requirement} needs --baseline, the model to compare with.")
        if self.costs is None and "expected_cost" in (*(self.checks or ()), *map(get_check_name, self.requested_keys)):
            raise InputError("expected_cost and the metrics of its rule need --costs, such as --costs=defect:20.")
        if self.ranking_check_name not in self.check_names:
            raise InputError(
                f"--rank_by={self.rank_by} needs {self.ranking_check_name} in --checks "
                f"(got {','.join(self.checks or ()) or 'none'})."
            )

    @property
    def check_names(self) -> list[str]:
        """The names of the checks to run, in execution order."""
        names = {"clean", "served", *(CHECKS if self.checks is None else self.checks)}
        names = names - {"expected_cost"} if self.costs is None else names | {"expected_cost"}
        if "clean" in (self.checks or ()):
            names.add("temperature")
        if "cost" in map(get_check_name, self.requested_keys):
            names.add("cost")
        return [name for name in CHECKS if name in names]

    @property
    def ranking_key(self) -> str:
        """The key of the metric that models are ranked by."""
        if self.rank_by:
            return self.rank_by
        if self.costs is not None:
            return "expected_cost"
        return "balanced_corruption_accuracy" if "corruptions" in self.check_names else "balanced_accuracy"

    @property
    def requested_keys(self) -> list[str]:
        """The keys of the metrics that `rank_by` and `require` name."""
        return [*filter(None, [self.rank_by]), *(requirement.metric_key.base_key for requirement in self.require)]

    @property
    def ranking_check_name(self) -> str:
        """The name of the check that measures `ranking_key`."""
        return get_check_name(self.ranking_key)

    def require_known_classes(self, class_names: Iterable[str]) -> None:
        """Raises `InputError` if `rank_by` or a requirement refers to a class that is not in `class_names`."""
        class_names = list(dict.fromkeys(class_names))
        normalized_names = set(map(normalize_class_name, class_names))
        names_by_flag = {f"--require={requirement}": requirement.metric_key.class_name for requirement in self.require}
        names_by_flag[f"--rank_by={self.rank_by}"] = split_key(self.ranking_key)[0]
        for flag, name in names_by_flag.items():
            if name is not None and normalize_class_name(name) not in normalized_names:
                error = create_unknown_name_error("class", name, class_names)
                raise InputError(f"{flag}: {error.message}")
