"""A two-block ResNet for the synthetic profiles."""

from torch import Tensor, nn

IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
"""The per-channel (mean, standard deviation) of ImageNet's RGB values in [0, 1]."""


def build_conv_bn(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Sequential:
    """Build a padded convolution without bias, followed by batch norm."""
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    """A basic ResNet block with stride 2: [n, in_channels, h, w] -> [n, out_channels, h / 2, w / 2]."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = build_conv_bn(in_channels, out_channels, kernel_size=3, stride=2)
        self.second = build_conv_bn(out_channels, out_channels, kernel_size=3, stride=1)
        self.shortcut = build_conv_bn(in_channels, out_channels, kernel_size=1, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.second(self.first(x).relu_())
        return (residual + self.shortcut(x)).relu_()


class TinyBackbone(nn.Sequential):
    """A stem and two residual blocks: images [n, 3, h, w] -> feature maps [n, 64, h / 8, w / 8].

    Attributes:
        dim: The number of output channels.
        is_foldable: Whether `fold_batch_norm` is exact for it.
        options: Empty, because no option of `TimmBackbone.apply_options` applies to it.
        num_prefix_tokens: 0, because it has no class token.
        statistics: The per-channel (mean, standard deviation) that its input is normalized with.
        has_single_column_map: Whether a strided convolution's output is one column wide.
    """

    dim = 64
    is_foldable = True
    num_prefix_tokens = 0
    statistics: tuple[tuple[float, ...], ...] = IMAGENET_STATISTICS

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__(
            build_conv_bn(3, 16, kernel_size=3, stride=2),
            nn.ReLU(inplace=True),
            ResidualBlock(16, 32),
            ResidualBlock(32, self.dim),
        )
        self.has_single_column_map = size[1] <= 8
        self.options: list[str] = []

    def get_block_parameters(self) -> list[list[nn.Parameter]]:
        """Return the parameters of each block, from the stem to the last block."""
        blocks = [list(layer.parameters()) for layer in self]
        return [parameters for parameters in blocks if parameters]
