"""The metrics of both papers and a leakage score. Images are uint8 tensors of shape (N, 3, H, W)."""

# These are listed here so that a `ModelSpec` and the command's help can name them without importing torch.
DISTANCES = ("fid", "kid", "kid_dinov2", "realism")  # compare the outputs with real images
DOMAIN_METRICS = (*DISTANCES, "lpips", "domain_accuracy", "leakage", "translation_score")
DIRECTORY_METRICS = (*DISTANCES, "structure")
