"""The files of a checkpoint. docs/checkpoint-format.md says what they hold."""

STATE = "state.json"
MODEL = "model.safetensors"
OPTIMIZER = "optimizer.safetensors"
REST = "rest.safetensors"
TENSOR_FILES = (MODEL, REST, OPTIMIZER)  # in the order of writing
