"""Plain facts about tensors: dtypes, devices, shapes and strides, errors."""
