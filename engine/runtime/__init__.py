"""Device, precision, compilation, CUDA graphs, process groups and thread pools."""
