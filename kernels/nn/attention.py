"""Multi-head self-attention inside windows, as a module."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..attention import window_attention


class WindowAttention(nn.Module):
    """Projects (N, H, W, dim) tokens to q, k and v, attends inside each window, and projects back.

    The parameters `qkv` and `proj` are laid out as in timm's and most other vision transformers' attention. Tokens that
    are already a sequence, (N, L, dim), are one window. There is no relative position bias, mask or dropout.
    """

    def __init__(
        self,
        dim: int,
        window_size: int | Sequence[int] | None = None,
        num_heads: int = 4,
        qkv_bias: bool = False,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if num_heads < 1 or dim % num_heads:
            raise ValueError(f"WindowAttention: num_heads must divide dim={dim}, and {num_heads} does not")
        self.dim, self.window_size, self.num_heads, self.backend = dim, window_size, num_heads, backend
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.proj = nn.Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim not in (3, 4) or x.shape[-1] != self.dim:
            raise ValueError(
                f"WindowAttention: x must be (N, H, W, {self.dim}) or (N, L, {self.dim}), not {tuple(x.shape)}"
            )
        grid, window = (x, self.window_size) if x.ndim == 4 else (x[:, None], None)
        q, k, v = self.qkv(grid).unflatten(3, (3, self.num_heads, self.dim // self.num_heads)).unbind(3)
        return self.proj(window_attention(q, k, v, window, backend=self.backend).view(x.shape))

    def extra_repr(self) -> str:
        return f"window_size={self.window_size}, num_heads={self.num_heads}"
