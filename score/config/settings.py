"""The trainer's settings. The defaults are the paper's."""

from typing import Literal

import attrs

from score.config.fields import add_validators, setting


@attrs.frozen(field_transformer=add_validators)
class Settings:
    """The settings that all methods share. `python -m score settings` prints their values and descriptions."""

    order: str = setting("order1", "Selects one of the profile's dataset orders.")
    validation: float = setting(
        0.0,
        "Holds out this fraction of each dataset's training identities, and evaluates on them instead of the test set. "
        "Use it for tuning.",
        high=0.9,
    )
    seed: int = setting(0, "Seeds the weight initialization, the batch sampling and the augmentation.")
    split_seed: int = setting(0, "Seeds the choice of validation identities, and any split that a dataset lacks.")
    max_people: int = setting(500, "Limits the number of training identities of a cloth-consistent benchmark.", low=2)
    cuhk03_boxes: Literal["labeled", "detected"] = setting(
        "labeled", "Selects CUHK03's bounding boxes: labeled or detected."
    )

    backbone: str = setting("resnet50.tv_in1k", "Selects the backbone: tiny, or the name of a timm model.")
    weights: str = setting(
        "pretrained",
        "Selects the backbone's initial weights: pretrained (from Hugging Face), none, or the path of a checkpoint. "
        "Setting backbone resets it.",
    )
    height: int = setting(256, "Sets the input height in pixels.", low=16, high=1024)
    width: int = setting(128, "Sets the input width in pixels.", low=8, high=1024)
    pooling: Literal["gem", "mean", "token"] = setting(
        "gem", "Selects the pooling of the last feature map: gem, mean, or token for a transformer's class token."
    )
    trained_blocks: int = setting(
        0, "Trains only this many of the backbone's last blocks, and freezes the rest. 0 trains the whole backbone."
    )

    people_per_batch: int = setting(32, "Sets the number of identities in a batch, the sampler's P.", low=2)
    images_per_person: int = setting(4, "Sets the number of images per identity in a batch, the sampler's K.", low=2)
    short_batch: float = setting(
        0.33,
        "Drops the last batch of a pass over the identities if it is smaller than this fraction of a full batch. "
        "0 matches the authors' data loader.",
        high=1,
    )
    epochs: int = setting(
        80, "Sets the number of epochs in stage 1. 0 trains no stage, and evaluates the initial weights."
    )
    later_epochs: int = setting(60, "Sets the number of epochs in each stage after the first.", low=1, later=True)
    epoch_steps: int = setting(
        0, "Sets the number of steps per epoch and dataset. 0 uses the number of images divided by the batch size."
    )
    reference_images: int = setting(
        0,
        "Multiplies epoch_steps by the square root of a dataset's number of training images divided by this number. "
        "At most 20 images of each identity count. 0 disables it.",
        neutral=0,
    )

    recipe: Literal["own", "shared"] = setting(
        "own",
        "With own, each method uses the optimizer and schedule that the profile lists for it. "
        "With shared, all methods use the same.",
    )
    optimizer: Literal["sgd", "adam", "adamw"] = setting(
        "sgd", "Selects sgd, adam or adamw. AdamW applies weight decay only to the encoder's weight matrices."
    )
    lr: float = setting(0.008, "Sets the base learning rate.")
    later_rate: float = setting(1.0, "Multiplies the learning rate from stage 2 on.", later=True)
    layer_decay: float = setting(
        1.0, "Sets each backbone block's learning rate as a fraction of the next block's.", low=0.01, high=1
    )
    head_gain: float = setting(1.0, "Multiplies the learning rate of a method's own parameters.")
    momentum: float = setting(0.9, "Sets SGD's momentum, or Adam's β1.", high=0.999)
    weight_decay: float = setting(1e-4, "Sets the optimizer's weight decay.")
    schedule: Literal["step", "stream", "cosine"] = setting(
        "step",
        "Selects the learning-rate schedule. step and cosine restart in each stage. "
        "stream is step with the epochs counted across stages.",
    )
    warmup_epochs: int = setting(10, "Sets the number of epochs of linear warmup, from 0.01 times the learning rate.")
    decay_epoch: int = setting(
        30, "Multiplies the learning rate by 0.1 from this epoch on. The cosine schedule does not use it."
    )
    second_decay_epoch: int = setting(
        0,
        "Multiplies the learning rate by 0.1 again from this epoch on. 0 disables it. "
        "The cosine schedule does not use it.",
    )

    rerank: bool = setting(False, "Evaluates with k-reciprocal re-ranking. It retrains nothing.", neutral=False)
    camera_centering: bool = setting(
        False, "Evaluates with each camera's mean feature subtracted. It retrains nothing.", neutral=False
    )

    device: str = setting("auto", "Selects cpu, cuda or cuda:N. auto uses a GPU if there is one, else the CPU.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto",
        "Sets the backbone's precision. auto uses bfloat16 on GPUs from Ampere on and on CPUs with AVX-512 BF16, "
        "float16 on older GPUs, and float32 on other CPUs.",
    )
    compile: Literal["auto", "always", "never"] = setting(
        "auto", "Controls torch.compile: always, never, or auto, which compiles long stages if compilation works."
    )
    winograd: Literal["auto", "always", "never"] = setting(
        "auto",
        "Controls a ResNet's Winograd convolutions, which are faster on a CPU and affect rounding: always, never, or "
        "auto, which uses them where precision=auto selects float32.",
    )
    deterministic: bool = setting(False, "Uses deterministic algorithms, so that runs on one GPU are bitwise equal.")
    threads: int = setting(0, "Sets the number of CPU threads, which affects rounding. 0 uses torch's default.")
    watch: int = setting(
        0,
        "Writes TensorBoard events and, with validation, logs mAP at this interval in epochs. 0 disables TensorBoard.",
    )

    @property
    def size(self) -> tuple[int, int]:
        """The input size, (height, width)."""
        return self.height, self.width


EXECUTION_SETTINGS = ("device", "compile", "winograd", "threads", "watch")
"""Settings that select how the same computation is executed. They are not part of a stage's cache key."""
EVALUATION_SETTINGS = ("rerank", "camera_centering")
"""Settings that change only the scores. They are in the keys of scores and scorecards, but not of stages."""
DATA_SETTINGS = ("order", "max_people", "cuhk03_boxes", "validation", "split_seed", "recipe")
"""Settings that act only through the data or through other settings, which are in the cache key themselves."""
TRANSFORMER_SETTINGS = {"optimizer": "adamw", "lr": 2e-4, "weight_decay": 0.05, "layer_decay": 0.85, "head_gain": 5.0}
"""The optimizer settings of a transformer backbone, which override the profile's and the method's."""
