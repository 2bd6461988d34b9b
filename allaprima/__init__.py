"""Fast training of image-to-image GANs: `allaprima.kernels`, `allaprima.models` and `allaprima.engine`."""
