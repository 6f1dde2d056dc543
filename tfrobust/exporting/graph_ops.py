"""The array namespace `xp` of an export's graph: NumPy's names for single TensorFlow operations.

`keras.ops` has these names too, but builds several operations for each, and some that TFLite lacks.
"""

import tensorflow as tf

abs = tf.abs
exp = tf.exp
log = tf.math.log
log1p = tf.math.log1p
sqrt = tf.sqrt
square = tf.square
max = tf.reduce_max
mean = tf.reduce_mean
sum = tf.reduce_sum
argmax = tf.argmax
maximum = tf.maximum
minimum = tf.minimum
where = tf.where
take = tf.gather
zeros_like = tf.zeros_like
matmul = tf.matmul
expand_dims = tf.expand_dims


def logaddexp(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Returns ln(exp(`first`) + exp(`second`)) without overflow."""
    return maximum(first, second) + log1p(exp(-abs(first - second)))
