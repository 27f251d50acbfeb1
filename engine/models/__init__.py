"""From a model's files to what the kernels take. What is not recognised is refused."""
