"""Reproduces Maeda et al.'s comparison of uncertainty estimation methods: table 2 and figures 1 and 2."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tfrobust
from tfrobust.config.study import StudyConfig, get_dataset_label
from tfrobust.data.images.thumbnails import from_thumbnail
from tfrobust.experiments.study_cache import RunResult, StudyCache
from tfrobust.experiments.study_report import Claim, StudyReport
from tfrobust.reporting.plots.canvas import Plot, create_plot, use_plot_style
from tfrobust.reporting.plots.robustness import draw_gallery
from tfrobust.storage.output_directory import OutputDirectory

FILES = ("table2.csv", "other_methods.csv", "figure1.png", "figure2.png")
# The macro F1 and the ECE of each variant in the paper's table 2.
_PAPER_RESULTS = {
    "cnn_softmax": (0.9947, 0.0042),
    "cnn_sigmoid": (0.9947, 0.0042),
    "cnn_softmax_smoothed": (0.9946, 0.0625),
    "cnn_sigmoid_smoothed": (0.9948, 0.0374),
    "vdcnn_softmax": (0.9948, 0.0035),
    "vdcnn_sigmoid": (0.9951, 0.0043),
    "vdcnn_softmax_smoothed": (0.9957, 0.0656),
    "vdcnn_sigmoid_smoothed": (0.9954, 0.0422),
    "evidential": (0.9642, 0.0208),
}
# The variants that the paper also evaluates with label smoothing and with temperature scaling.
_BASE_VARIANTS = [name for name in _PAPER_RESULTS if name.endswith(("softmax", "sigmoid"))]
_TARGET_F1 = 0.994

type TableRow = dict[str, Any]


def list_variants(config: StudyConfig) -> dict[str, dict[str, Any]]:
    """Returns the training settings of the paper's nine variants, and of two methods that it only describes."""
    variants: dict[str, dict[str, Any]] = {}
    for name in _PAPER_RESULTS:
        variants[name] = {"head": next(head for head in ("softmax", "sigmoid", "evidential") if head in name)}
        if name.startswith("vdcnn"):
            # The sigmoid loss is a mean over the ten classes, so its KL term needs a tenth of the weight.
            variants[name] |= {"layers": "sparse_vd", "kl_weight": 0.01 if "sigmoid" in name else 0.1}
        if name.endswith("smoothed"):
            variants[name]["label_smoothing"] = config.label_smoothing
    variants |= {"flipout": {"layers": "flipout", "kl_weight": 0.1}, "abstain": {"head": "abstain"}}
    common_settings = {"network": "cnn1" if config.quick else "table1", "epochs": config.epochs or 4, "shift": 2}
    return {name: common_settings | settings for name, settings in variants.items()}


def _train_and_evaluate(config: StudyConfig, directory: Path, settings: dict[str, Any], ood_dataset: str) -> RunResult:
    """Trains a model with `settings` into `directory`, and returns its results on the test split and `ood_dataset`."""
    # A finished model without a stored result may have other settings. An unfinished one with these settings resumes.
    tfrobust.train(config.dataset, directory, overwrite=True, **settings, **config.train_options)
    checks = ["clean", "coverage", "rotation", "ood"]
    report = tfrobust.check(
        {"model": directory}, config.dataset, ood=[ood_dataset], checks=checks, **config.check_options
    )
    entry = report.models["model"]
    [ood_result] = entry["ood"]["sets"].values()
    return {
        "figures": report.figures("model"),
        "ece_if_calibrated": entry["ece_if_calibrated"],
        "temperature": {key: value for key, value in entry.get("temperature", {}).items() if key != "reliability"},
        "pruned": entry["facts"].get("pruned", 0.0),
        "rotation": entry["rotation"]["image"],
        "unknown": ood_result,
    }


def _build_row(variant: str, run: RunResult, *, is_calibrated: bool) -> TableRow:
    """Returns the row of table 2 for the `run` of `variant`, after temperature scaling if `is_calibrated`."""
    metrics = run["figures"]
    suffixes = ("", "_low", "_high")
    ece_key = "ece_calibrated" if is_calibrated else "ece"
    paper_f1, paper_ece = _PAPER_RESULTS.get(variant, (None, None))
    return {
        "variant": f"{variant}_calibrated" if is_calibrated else variant,
        **{f"macro_f1{suffix}": metrics[f"macro_f1{suffix}"] for suffix in suffixes},
        **{f"ece{suffix}": metrics[f"{ece_key}{suffix}"] for suffix in suffixes},
        "ece_if_perfect": (run["temperature"] if is_calibrated else run)["ece_if_calibrated"],
        "paper_macro_f1": paper_f1,
        "paper_ece": None if is_calibrated else paper_ece,
        "temperature": run["temperature"].get("value"),
        "ece_calibrated": metrics.get("ece_calibrated"),
        "pruned": run["pruned"],
        "ood_auroc": metrics["ood_auroc"],
        "ood_auroc_by_confidence": None if is_calibrated else run["unknown"]["scores"]["confidence"]["auroc"]["value"],
        "coverage_cv": metrics.get("coverage_cv"),
    }


def _get_confidence_curves(runs: dict[str, RunResult]) -> dict[str, np.ndarray]:
    """Returns the confidence by rotation angle of each of the paper's 13 variants."""
    curves = {name: runs[name]["rotation"]["confidence"] for name in _PAPER_RESULTS}
    curves |= {f"{name}_calibrated": runs[name]["rotation"]["confidence_calibrated"] for name in _BASE_VARIANTS}
    return {name: np.array(curve) for name, curve in curves.items()}


def _format_range(values: Sequence[float], decimal_count: int = 4) -> str:
    return f"{min(values):.{decimal_count}f} to {max(values):.{decimal_count}f}"


def evaluate_table_claims(rows: dict[str, TableRow]) -> list[Claim]:
    """Returns the claims of table 2, evaluated on its `rows` by variant."""
    non_evidential_rows = [rows[name] for name in _PAPER_RESULTS if name != "evidential"]
    evidential_row = rows["evidential"]
    base_rows = [rows[name] for name in _BASE_VARIANTS]
    smoothed_rows = [rows[f"{name}_smoothed"] for name in _BASE_VARIANTS]
    return [
        Claim(
            "CNN and VDCNN variants reach an F1 of 0.9946 to 0.9957",
            f"every confidence interval reaches {_TARGET_F1}",
            _format_range([row["macro_f1"] for row in non_evidential_rows]),
            all(row["macro_f1_high"] >= _TARGET_F1 for row in non_evidential_rows),
        ),
        Claim(
            "The evidential CNN is less accurate, at 0.9642",
            "its confidence interval is below the mean of the others",
            f"{evidential_row['macro_f1']:.4f}",
            evidential_row["macro_f1_high"] < np.mean([row["macro_f1"] for row in non_evidential_rows]),
        ),
        Claim(
            "Models without label smoothing have an ECE of 0.0035 to 0.0043",
            "no confidence interval is above the paper's value",
            _format_range([row["ece"] for row in base_rows]),
            all(row["ece_low"] <= row["paper_ece"] for row in base_rows),
        ),
        Claim(
            "Label smoothing increases the ECE",
            "in each of the four pairs",
            f"{_format_range([row['ece'] for row in smoothed_rows])} with smoothing",
            all(smoothed["ece"] > base["ece"] for base, smoothed in zip(base_rows, smoothed_rows, strict=True)),
        ),
    ]


def _compute_total_curvature(curve: np.ndarray) -> float:
    return np.abs(np.diff(curve, 2)).sum()


def _create_smoothness_claim(curves: dict[str, np.ndarray], suffix: str, method: str) -> Claim:
    """Returns the claim that `method`, whose variants in `curves` end in `suffix`, makes every curve smoother."""
    ratios = [
        _compute_total_curvature(curves[f"{name}_{suffix}"]) / _compute_total_curvature(curves[name])
        for name in _BASE_VARIANTS
    ]
    return Claim(
        f"{method} makes that curve smoother",
        "the sum of absolute second differences decreases in each of the four pairs",
        f"ratios of {_format_range(ratios, 2)}",
        max(ratios) < 1,
    )


def evaluate_figure_claims(runs: dict[str, RunResult]) -> list[Claim]:
    """Returns the claims of figures 1 and 2, evaluated on the `runs` by variant."""
    curves = _get_confidence_curves(runs)
    angles = np.array(runs["evidential"]["rotation"]["angles"])
    ood_result = runs["cnn_softmax"]["unknown"]
    top_confidences = [max(image["confidences"]) for image in ood_result["surest"]]
    confident_fractions = [float(np.mean(curves[name] >= 0.9)) for name in _BASE_VARIANTS]
    off_axis_confidence = curves["evidential"][np.abs((angles + 90) % 180 - 90) > 30].mean()
    return [
        Claim(
            "The CNN can be confident on images that are not digits",
            "the eight highest confidences are above 0.9",
            f"{_format_range(top_confidences, 3)}; the mean of all is {ood_result['mean_confidence']:.2f}",
            min(top_confidences) > 0.9,
        ),
        Claim(
            "Without calibration or smoothing, confidence is near 1 at almost every rotation of a 6",
            "at least 0.9 at 80% of angles, for all four models",
            f"at {min(confident_fractions):.0%} to {max(confident_fractions):.0%} of angles",
            min(confident_fractions) >= 0.8,
        ),
        _create_smoothness_claim(curves, "calibrated", "Calibration"),
        _create_smoothness_claim(curves, "smoothed", "Label smoothing"),
        Claim(
            "The evidential CNN's confidence is near 0 except around 0 and π",
            "its mean at angles more than 30° from those is below 0.2",
            f"{off_axis_confidence:.2f}",
            off_axis_confidence < 0.2,
        ),
    ]


@use_plot_style()
def _plot_ood_gallery(runs: dict[str, RunResult]) -> Plot:
    """Returns figure 1: the out-of-distribution images with the highest confidence."""
    plot, [[image_axis], [bar_axis]] = create_plot(10, 2.6, 2, height_ratios=[1.2, 1])
    draw_gallery(image_axis, bar_axis, runs["cnn_softmax"]["unknown"]["surest"], "C0")
    image_axis.set_title("The OOD images with the highest confidence, above the CNN's confidence in the digits 0 to 9")
    return plot


@use_plot_style()
def _plot_rotation_curves(runs: dict[str, RunResult]) -> Plot:
    """Returns figure 2: a panel for each model family, and a fourth with the image at each angle, as in the paper."""
    plot, [[*curve_axes, image_axis]] = create_plot(11, 7, column_count=4, sharey=True, width_ratios=[6, 6, 6, 1])
    rotation = runs["evidential"]["rotation"]
    curves = _get_confidence_curves(runs)
    families = {"cnn": "CNN", "vdcnn": "VDCNN", "evidential": "Evidential CNN"}
    for (family, title), axis in zip(families.items(), curve_axes, strict=True):
        for name in (name for name in curves if name.startswith(family)):
            color = "C1" if "calibrated" in name else "C2" if "smoothed" in name else "C0"
            line_style = "--" if "sigmoid" in name else "-"
            label = name.partition("_")[2].replace("_", ", ")
            axis.plot(curves[name], rotation["angles"], line_style, color=color, linewidth=1.2, label=label)
        axis.set(title=title, xlabel="Confidence", xlim=(0, 1.03))
    half_angle_step = 180 / (len(rotation["strip"]) - 1)
    images = np.vstack([from_thumbnail(thumbnail) for thumbnail in rotation["strip"]])
    image_axis.imshow(images, extent=(0, 1, 360 + half_angle_step, -half_angle_step), aspect="auto")
    image_axis.set_axis_off()
    curve_axes[0].set_yticks(range(0, 361, 90), ["0", "π/2", "π", "3π/2", "2π"])
    curve_axes[0].set_ylabel("Angle")
    plot.legend(*curve_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return plot


def run_study(config: StudyConfig, output_directory: OutputDirectory, *, quiet: bool) -> StudyReport:
    """Computes the runs of `config` that `output_directory` does not contain yet, and analyzes all of them."""
    ood_dataset = "sample:fashion" if config.quick else config.others[0]
    variants = list_variants(config)
    settings = {
        "dataset": get_dataset_label(config.dataset),
        "unknown": get_dataset_label(ood_dataset),
        "label_smoothing": config.label_smoothing,
        **variants["cnn_softmax"],
    }
    runs_directory = output_directory.path / "runs"
    tasks = {
        name: functools.partial(_train_and_evaluate, config, runs_directory / name, variant_settings, ood_dataset)
        for name, variant_settings in variants.items()
    }
    cache = StudyCache(output_directory, settings, quiet=quiet)
    runs = cache.load_or_compute(tasks)

    paper_rows = [_build_row(name, runs[name], is_calibrated=False) for name in _PAPER_RESULTS]
    paper_rows += [_build_row(name, runs[name], is_calibrated=True) for name in _BASE_VARIANTS]
    extra_rows = [_build_row(name, runs[name], is_calibrated=False) for name in runs if name not in _PAPER_RESULTS]
    tables = {"table2": paper_rows + [row for row in extra_rows if row["macro_f1_high"] >= _TARGET_F1]}
    if below_target_rows := [row for row in extra_rows if row["macro_f1_high"] < _TARGET_F1]:
        tables["other_methods"] = below_target_rows
    context = {"mean_f1": np.mean([row["macro_f1"] for row in paper_rows]), "below_target_rows": below_target_rows}
    return StudyReport(
        evaluate_table_claims({row["variant"]: row for row in paper_rows}) + evaluate_figure_claims(runs),
        tables,
        {"figure1": _plot_ood_gallery(runs), "figure2": _plot_rotation_curves(runs)},
        settings | context | cache.describe_provenance(),
    )
