"""The metrics of both papers and a leakage score. Images are uint8 tensors of shape (N, 3, H, W)."""

# The metrics of `domains.DomainEvaluator`, listed here so that a `ModelSpec` can name them without importing torch.
DOMAIN_METRICS = ("fid", "kid", "kid_dinov2", "lpips", "domain_accuracy", "leakage", "translation_score")
