"""Use any timm model that outputs a feature map or a token sequence as a backbone."""

import difflib
import sys
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from score.backbones.blocks import find_tail_names, group_into_blocks
from score.backbones.checkpoint_file import summarize_error
from score.backbones.tiny import IMAGENET_STATISTICS
from score.errors import ScoreError

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


class TimmBackbone(nn.Module):
    """A timm model without its classifier: images [n, 3, height, width] -> feature maps [n, d, h, w].

    The models in `RESNETS` get the paper's modifications: last stride 1, and an unpadded stem pooling in ceiling mode.
    A token sequence becomes a feature map of one column, [n, d, num_tokens, 1].

    Attributes:
        name: The model's name in timm.
        size: The input size, (height, width).
        net: The timm model, or its equivalent from `load_inference_network` if that was passed as `network`.
        options: The options in effect; see `apply_options`.
        is_foldable: Whether `fold_batch_norm` is exact for it.
        statistics: The per-channel (mean, standard deviation) that its input is normalized with.
        num_prefix_tokens: The number of class and register tokens before the patch tokens.
        keeps_class_token: Whether the feature map's first position is the class token.
        attention_layers: The layers that can use fused attention.
        channels_last: Whether the channels are the last dimension of `net`'s output.
        dim: The number of output channels d.
        has_single_column_map: Whether a strided convolution's output is one column wide.
    """

    def __init__(
        self, name: str, pretrained: bool, size: tuple[int, int], keep_class_token: bool = False, network: Any = None
    ) -> None:
        super().__init__()
        self.name, self.size = name, size
        self.net = create_network(name, pretrained, size) if network is None else network
        self.options: list[str] = []
        self.is_foldable = is_resnet(name)
        if is_resnet(name):
            self.net.maxpool = nn.MaxPool2d(3, 2, ceil_mode=True)
            for layer in self.net.layer4[0].modules():
                if isinstance(layer, nn.Conv2d):
                    layer.stride = (1, 1)
        config = getattr(self.net, "pretrained_cfg", {})
        default_mean, default_std = IMAGENET_STATISTICS
        self.statistics = (tuple(config.get("mean", default_mean)), tuple(config.get("std", default_std)))
        self.num_prefix_tokens = getattr(self.net, "num_prefix_tokens", 0)
        self.keeps_class_token = keep_class_token
        self.attention_layers = [layer for layer in self.net.modules() if getattr(layer, "fused_attn", False)]
        self.probe_output(size)

    def train(self, mode: bool = True) -> "TimmBackbone":
        """Set the mode. Training on a CPU uses plain matrix products, as fused attention's backward is far slower."""
        for layer in self.attention_layers:
            layer.fused_attn = not (mode and next(self.parameters()).is_cpu)
        return super().train(mode)

    @torch.no_grad()
    def probe_output(self, size: tuple[int, int]) -> None:
        """Run one image to check that `size` works, and to set `channels_last`, `dim` and `has_single_column_map`."""
        output_widths: list[int] = []

        def record_width(module: nn.Module, inputs: Any, output: Tensor) -> None:
            output_widths.append(output.shape[3])

        strided_convs = [layer for layer in self.modules() if isinstance(layer, nn.Conv2d) and layer.stride[1] > 1]
        hooks = [conv.register_forward_hook(record_width) for conv in strided_convs]
        maps = self.net.eval().forward_features(torch.zeros(1, 3, *size))
        self.train()
        for hook in hooks:
            hook.remove()
        if not isinstance(maps, Tensor) or maps.ndim not in (3, 4):
            raise ScoreError("forward_features returns neither a single feature map nor a single token sequence")

        if maps.ndim == 3 or getattr(self.net, "output_fmt", None) == "NHWC":
            self.channels_last = True
        else:  # a model may output NHWC without declaring it
            self.channels_last = maps.shape[1] != self.net.num_features and maps.shape[3] == self.net.num_features
        self.dim: int = maps.shape[-1 if self.channels_last else 1]
        self.has_single_column_map = 1 in output_widths

    def forward(self, images: Tensor) -> Tensor:
        maps = self.net.forward_features(images)
        if maps.ndim == 3:  # [n, num_tokens, d]
            tokens = maps[:, self.num_prefix_tokens :]
            if self.keeps_class_token:
                tokens = torch.cat([maps[:, :1], tokens], dim=1)
            maps = tokens[:, :, None]
        return maps.permute(0, 3, 1, 2) if self.channels_last else maps

    def apply_options(self, options: Collection[str]) -> None:
        """Apply the options for which the model has a layer, and list those in `self.options`.

        An encoder file records them, so that it is rebuilt as it was trained.

        Args:
            options: Any of these names:
                - `fc_norm`: Apply the final norm after pooling, where timm defines it for EVA02, BEiT and some ViTs.
                - `quick_gelu`: Replace GELU with QuickGELU, with which OpenAI's CLIP was trained.
                - `qkv_bias_separate`: Call each `qkv` layer as a module. timm otherwise passes its weight to
                  `F.linear`, which bypasses adapters and the hooks of least-squares fusion.
        """
        from timm.layers import get_act_layer

        applied_options = set()
        if "fc_norm" in options and not isinstance(getattr(self.net, "fc_norm", None), nn.Identity | None):
            applied_options.add("fc_norm")
        for layer_name, layer in list(self.net.named_modules()):
            if "quick_gelu" in options and type(layer).__name__ == "GELU":
                self.net.set_submodule(layer_name, get_act_layer("quick_gelu")())
                applied_options.add("quick_gelu")
            has_split_bias = hasattr(layer, "qkv_bias_separate") and getattr(layer, "q_bias", None) is not None
            if "qkv_bias_separate" in options and has_split_bias:
                layer.qkv_bias_separate = True
                applied_options.add("qkv_bias_separate")
        self.options = sorted(applied_options)

    def normalize_pooled(self, pooled: Tensor) -> Tensor:
        """Apply the model's `fc_norm` to pooled features, [n, d]."""
        return self.net.fc_norm(pooled)

    def has_class_token(self) -> bool:
        """Return whether the model's first output token is a class token, and not a register or a patch."""
        names = [name.rpartition(".")[2] for name, _ in self.net.named_parameters()]
        return bool(self.num_prefix_tokens) and ("cls_token" in names or "reg_token" not in names)

    def get_block_parameters(self) -> list[list[nn.Parameter]]:
        """Return the parameters of each block, from the stem to the last block that the forward pass uses."""
        import timm

        builder = timm.models.model_entrypoint(self.name)
        return group_into_blocks(self.net, probe_tail_names(self.name, self.size, self.keeps_class_token, builder))

    def get_no_decay_parameters(self) -> set[nn.Parameter]:
        """Return the parameters that the model's `no_weight_decay()` names, directly or by a pattern or a module."""
        patterns = self.net.no_weight_decay() if hasattr(self.net, "no_weight_decay") else ()
        return {
            parameter
            for name, parameter in self.net.named_parameters()
            if any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for pattern in patterns)
        }


@cache
def probe_tail_names(
    name: str, size: tuple[int, int], keep_class_token: bool, builder: Callable[[], nn.Module]
) -> frozenset[str]:
    """Run `find_tail_names` on a new model, which has no adapter or frozen layer. `builder` is only a cache key."""
    with torch.random.fork_rng([]), torch.enable_grad():
        backbone = TimmBackbone(name, False, size, keep_class_token).eval().requires_grad_()
        return find_tail_names(backbone.net, backbone(torch.randn(1, 3, *size)))


def has_fixed_size(name: str) -> bool:
    """Return whether a timm model is built for one input size."""
    import timm

    return getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False)


def create_network(name: str, pretrained: bool, size: tuple[int, int] | None) -> Any:
    """Create a timm model without its classifier, for inputs of `size`, or of its pretraining size if that is None."""
    import timm

    size_argument = {"img_size": size} if size and has_fixed_size(name) else {}
    return timm.create_model(name, pretrained=pretrained, num_classes=0, **size_argument)


def is_resnet(name: str) -> bool:
    """Return whether `name`, without its pretrained tag, is one of `RESNETS`."""
    return name.split(".")[0] in RESNETS


def check_model_name(name: str) -> None:
    """Raise a `ScoreError` that suggests the closest name, unless timm has the architecture and the tag of `name`."""
    import timm

    if not timm.is_model(name):
        architecture = name.split("/")[-1].split(".")[0]
        close_matches = difflib.get_close_matches(architecture, timm.list_models(), n=1)
        hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
        raise ScoreError(
            f"Unknown backbone {name!r}.{hint} Use tiny or a name from timm.list_models(). "
            "For a custom model, first import the module that registers it with timm."
        )
    try:
        timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        architecture, _, tag = name.partition(".")
        tagged_names = timm.list_models(f"{architecture}.*", include_tags=True)
        close_matches = difflib.get_close_matches(name, tagged_names, n=1, cutoff=0)
        raise ScoreError(
            f"backbone={name} has the unknown pretrained tag {tag!r}. Did you mean "
            f"{(close_matches or [architecture])[0]!r}? timm.list_pretrained('{architecture}.*') lists the tags."
        ) from error


def build_timm(name: str, pretrained: bool, size: tuple[int, int], keep_class_token: bool) -> TimmBackbone:
    """Build a `TimmBackbone`, and convert any failure to a `ScoreError` that names its cause."""
    check_model_name(name)
    try:
        return TimmBackbone(name, pretrained, size, keep_class_token)
    except Exception as error:  # the hub, the file formats and the models each raise their own exception types
        raise ScoreError(explain_build_error(name, size, error)) from error


def explain_build_error(name: str, size: tuple[int, int], error: Exception) -> str:
    """Return a message that attributes `error` to the pretrained weights or to the input size, with a remedy."""
    cause = summarize_error(error)
    if can_build(name, size):
        return (
            f"Could not load the pretrained weights of backbone={name}: {cause}\n"
            "Without network access, set weights to the path of a local checkpoint."
        )
    message = f"The backbone {name} does not work at height={size[0]} width={size[1]}: {cause}"
    for height, width in list_nearby_sizes(name, size):
        if can_build(name, (height, width)):
            return f"{message}\nThe nearest size found to work is height={height} width={width}."
    return f"{message}\nNo size was found to work. Choose another backbone."


def can_build(name: str, size: tuple[int, int]) -> bool:
    """Return whether the model builds and runs at `size`, without pretrained weights."""
    try:
        TimmBackbone(name, False, size)
    except Exception:
        return False
    return True


def list_nearby_sizes(name: str, size: tuple[int, int]) -> list[tuple[int, int]]:
    """List the input sizes to try when `size` fails.

    Args:
        name: The name of a timm model.
        size: The (height, width) that failed.

    Returns:
        The pretraining size, `size` rounded to multiples of common strides and patch sizes, and the squares of those
        heights and widths. The nearest to `size` comes first.
    """
    import timm

    pretraining_shape: Any = getattr(timm.models.get_pretrained_cfg(name), "input_size", (3, 224, 224))
    candidates = {tuple(pretraining_shape[1:])}
    for stride in (8, 14, 16, 32, 64, 128):
        height, width = (stride * max(1, round(side / stride)) for side in size)
        candidates |= {(height, width), (height, height), (width, width)}
    candidates.discard(size)

    def compute_distance(candidate: tuple[int, int]) -> int:
        return abs(candidate[0] - size[0]) + abs(candidate[1] - size[1])

    return sorted(candidates, key=lambda candidate: (compute_distance(candidate), candidate))


def get_user_builders(name: str) -> list[Any]:
    """Return a list with the model's entry point if the user registered `name` with timm, else an empty list."""
    timm = sys.modules.get("timm")  # if timm has not been imported, no model can have been registered
    if timm is None or not timm.is_model(name):
        return []
    builder = timm.models.model_entrypoint(name)
    return [] if builder.__module__.startswith("timm.") else [builder]


def is_transformer(name: str) -> bool:
    """Return whether a backbone has attention or layer norm. Those are pretrained with AdamW, and SGD degrades them."""
    if name == "tiny" or is_resnet(name):
        return False
    import timm

    check_model_name(name)
    return has_attention(name, timm.models.model_entrypoint(name))


@cache
def has_attention(name: str, builder: Callable[[], nn.Module]) -> bool:
    """Build the model and inspect its layers. `builder` is only a cache key, in case `name` is registered again."""
    import timm

    with torch.random.fork_rng([]):
        layers = list(timm.create_model(name).modules())
    return any(isinstance(layer, nn.LayerNorm) or "Attention" in type(layer).__name__ for layer in layers)
