"""Adversarial attacks on a `Model`, in NumPy. Pixel values range from 0 to 1.

Nakajima's robustness radius is the norm of the smallest perturbation within the pixel range that changes the predicted
class. An attack reports only perturbations that it has evaluated, so every radius is an upper bound.
"""
