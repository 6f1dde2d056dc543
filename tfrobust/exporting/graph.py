"""The parts of an export's graph that all formats share: the network, input validation and the decision."""

import dataclasses

import numpy as np
import tensorflow as tf

from tfrobust.core.errors import InputError
from tfrobust.core.model import Model
from tfrobust.core.policy import AbstentionReason, Policy
from tfrobust.exporting import graph_ops
from tfrobust.metrics.validity import get_class_name
from tfrobust.models.preprocessed import PreprocessedModel
from tfrobust.policy.decision import decide

Tensors = dict[str, tf.Tensor]
# Bicubic and Lanczos resizing overshoot only at edges. Another pixel range exceeds [0, 1] by more, or everywhere.
_MAX_OVERSHOOT = 0.5
_MAX_MEAN_OVERSHOOT = 0.03


def require_graph(backend: Model) -> None:
    """Raises `InputError` if `backend` cannot be built into a TensorFlow graph."""
    if not hasattr(backend, "build_graph_outputs"):
        raise InputError(
            "The model has no TensorFlow graph to export: TFLite files, ONNX files and Python functions can only be "
            "checked. Pass the Keras model or SavedModel that it was converted from."
        )
    if not backend.info.is_exportable:
        raise InputError(
            "The model's graph has cuDNN recurrent operations, so its export would not run on a CPU. Pass the Keras "
            "model, or save it again with use_cudnn=False in its recurrent layers."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class SelectiveClassifier:
    """Builds TensorFlow operations for a `model` and the `policy` by which it predicts or abstains."""

    model: PreprocessedModel
    policy: Policy = dataclasses.field(default_factory=Policy)

    @property
    def fixed_batch_size(self) -> int | None:
        """The only batch size that `run_network` accepts, or None for any."""
        return self.model.backend.fixed_batch_size  # type: ignore[attr-defined]

    def run_network(self, images: tf.Tensor) -> Tensors:
        """Returns `logits` `[N,K]` and any `features` `[N,D]` and `samples` `[N,S,K]`, for normalized `images`."""
        build_graph_outputs = self.model.backend.build_graph_outputs(images)  # type: ignore[attr-defined]
        outputs = {"logits": build_graph_outputs["plain_logits"]}
        if self.model.info.features:
            outputs["features"] = tf.ensure_shape(
                build_graph_outputs["features"], [None, self.model.info.features.width]
            )
        if self.model.info.sample_count > 1:
            outputs["samples"] = tf.transpose(build_graph_outputs["logits"], [1, 0, 2])
        return outputs

    def validate_images(self, images: tf.Tensor, clipped_images: tf.Tensor) -> tf.Tensor:
        """Returns an `AbstentionReason` code `[N]` for the size and pixel range of `images`.

        Args:
            images: Float images `[N,H,W,C]` of any size.
            clipped_images: `images` clipped to [0, 1].
        """
        overshoot = tf.abs(images - clipped_images)
        is_in_range = (tf.reduce_max(overshoot, axis=[1, 2, 3]) <= _MAX_OVERSHOOT) & (
            tf.reduce_mean(overshoot, axis=[1, 2, 3]) <= _MAX_MEAN_OVERSHOOT  # False for NaN too.
        )
        has_expected_size = tf.reduce_all(tf.shape(images)[1:] == self.model.info.shape)
        reason = tf.where(is_in_range, int(AbstentionReason.ACCEPTED), int(AbstentionReason.PIXELS_OUT_OF_RANGE))
        return tf.where(has_expected_size, reason, int(AbstentionReason.WRONG_SIZE))

    def build_decision(self, outputs: Tensors, input_reason: tf.Tensor) -> Tensors:
        """Returns `decide` for the `outputs` of `run_network`, with `accept`, `class_name`, and `reason` as text.

        `input_reason` is the code from input validation. It takes precedence over the policy's reason.
        """
        info = self.model.info
        logits = tf.transpose(outputs["samples"], [1, 0, 2]) if "samples" in outputs else outputs["logits"][None]
        decision = decide(self.policy, self.model.head, logits, outputs.get("features"), graph_ops)
        reason = tf.maximum(decision["reason"], input_reason)
        class_names = [
            get_class_name(info.class_names, label).encode(errors="replace") for label in range(info.class_count)
        ]
        return decision | {
            "accept": reason == int(AbstentionReason.ACCEPTED),
            "class_name": tf.gather(class_names, decision["label"]),
            "reason": tf.gather([member.text for member in AbstentionReason], reason),
        }

    def get_decision_input_specs(self) -> dict[str, tf.TensorSpec]:
        """Returns the specs of the network outputs that `build_decision` reads."""
        info = self.model.info
        width = info.class_count + self.model.head.extra_logit_count
        shapes = {"samples": [info.sample_count, width]} if info.sample_count > 1 else {"logits": [width]}
        if info.features and self.policy.centroids is not None:
            shapes["features"] = [info.features.width]
        return {name: tf.TensorSpec([None, *shape], name=name) for name, shape in shapes.items()}


def to_network_outputs(logits: np.ndarray) -> dict[str, np.ndarray]:
    """Converts `logits` `[S,N,K]` to the format of `SelectiveClassifier.run_network`."""
    return {"samples": np.ascontiguousarray(logits.transpose(1, 0, 2))} if len(logits) > 1 else {"logits": logits[0]}
