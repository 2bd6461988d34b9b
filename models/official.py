"""The check that a converter of official checkpoints has read every tensor."""

from collections.abc import Collection


def check_no_keys_remain(network: str, keys: Collection[str]) -> None:
    """Raise `ValueError` for unread `keys`, without which the imported `network` would compute something else."""
    if keys:
        listed = ", ".join(sorted(keys)[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
        raise ValueError(f"{network} has unexpected keys: {listed}")
