"""Keras callbacks for annealing, validation and neuron coverage."""
