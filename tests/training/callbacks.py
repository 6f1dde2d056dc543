import itertools

import keras


class Interrupt(keras.callbacks.Callback):
    """Raises `KeyboardInterrupt` after `step_count` training steps."""

    def __init__(self, step_count):
        super().__init__()
        self.remaining_steps = itertools.count(step_count, -1)

    def on_train_batch_begin(self, batch, logs=None):
        if not next(self.remaining_steps):
            raise KeyboardInterrupt
