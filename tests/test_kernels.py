import os
import subprocess
import sys

PROGRAM = """
import tfrobust, keras, numpy as np
model = keras.Sequential([keras.Input((16, 16, 3)), *(keras.layers.Conv2D(64, 3, activation="relu") for _ in range(2))])
print(model.predict(np.ones((1, 16, 16, 3)), verbose=0).shape)
"""


def test_batch_of_one_does_not_use_reference_convolution():
    """oneDNN logs the kernel of each operation. "ref" is its slow reference implementation."""
    environment = {name: value for name, value in os.environ.items() if name != "TF_ENABLE_ONEDNN_OPTS"}
    command = [sys.executable, "-c", PROGRAM]
    output = subprocess.check_output(command, env=environment | {"ONEDNN_VERBOSE": "1"}, text=True)
    assert "(1, 12, 12, 64)" in output
    assert ",convolution,ref" not in output
