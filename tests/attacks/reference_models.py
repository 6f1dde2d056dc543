"""Models whose exact radii can be computed independently of the attacks."""

import numpy as np
from scipy import optimize, special

from tests.numpy_model import NumpyModel

NORMS = {"l2": 2, "linf": np.inf}


def compute_linear_radius(image, weights, norm):
    """Returns the exact radius of a flattened `image` under the linear model `weights`, by root finding."""
    scores = image @ weights
    radii = [np.inf]
    for target in np.delete(np.arange(len(scores)), scores.argmax()):
        gradient = weights[:, scores.argmax()] - weights[:, target]

        def compute_perturbation(scale, gradient=gradient):
            return np.clip(image - scale * (gradient if norm == 2 else np.sign(gradient)), 0, 1) - image

        def compute_margin(scale, gradient=gradient, target=target):
            return scores.max() - scores[target] + gradient @ compute_perturbation(scale)

        if compute_margin(1e6) < 0:
            radii.append(np.linalg.norm(compute_perturbation(optimize.brentq(compute_margin, 0, 1e6)), norm))
    return min(radii)


class ThresholdingModel(NumpyModel):
    """Applies a steep sigmoid at 0.5 to each pixel, as adversarially trained MNIST models learn to."""

    def forward(self, images):
        return super().forward(special.expit(30 * (images - 0.5)))

    def compute_margin_gradient(self, images, predicted, target):
        activations = special.expit(30 * (images - 0.5))
        gradient = (self.weights[:, predicted] - self.weights[:, target]).T.reshape(images.shape)
        return self.compute_class_scores(images), gradient * 30 * activations * (1 - activations)

    def compute_linf_radius(self, image):
        """Each logit margin is monotonic in each pixel, so the optimal perturbation is a vertex of the L∞ ball."""
        predicted = self.compute_class_scores(image[None])[0].argmax()
        signs = np.sign(self.weights - self.weights[:, [predicted]]).T.reshape(-1, *image.shape)

        def compute_margin(radius):
            scores = self.compute_class_scores((image + radius * signs).clip(0, 1))
            return np.delete(scores[:, predicted] - scores.diagonal(), predicted).min()

        return optimize.brentq(compute_margin, 0, 1)


def build_thresholding_problem(image_count, class_count):
    """Returns a `ThresholdingModel`, images whose pixels are far from its threshold, and their exact L∞ radii."""
    generator = np.random.default_rng(0)
    model = ThresholdingModel(generator.normal(size=(100, class_count)), shape=(10, 10, 1))
    images = generator.uniform(0.1, 0.9, (image_count, 10, 10, 1)).astype(np.float32)
    images = np.where(images < 0.5, images / 2, (1 + images) / 2)
    return model, images, np.array([model.compute_linf_radius(image) for image in images])
