"""Decode image files to uint8 arrays of one size. Worker processes import this module, so it has few imports."""

import re
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageOps

from score.errors import ScoreError
from score.io.progress import create_progress_bar

MEMBER_SEPARATOR = "::"
"""Separates a file from an archive member or a box in it: `cuhk-03.mat::labeled/1_001_1_01`, `scene.jpg::x,y,w,h`."""
MIN_IMAGES_FOR_POOL = 4000
"""Fewer images are decoded in this process. Threads do not help: on small images, PIL mostly holds the GIL."""
MAX_PIXELS = 50_000_000
BLOCK_SIZE = 64
"""The number of images in one worker task."""
MAX_LISTED_FAILURES = 20


class ImageDecodeError(ScoreError):
    """One or more images could not be read.

    Attributes:
        reasons: The reason for each failure, by path.
        is_complete: Whether every image was tried. If False, images that are not in `reasons` may also be invalid.
    """

    def __init__(self, reasons: dict[str, str], is_complete: bool = True) -> None:
        self.reasons = reasons
        self.is_complete = is_complete
        lines = [f"{path}: {reason}." for path, reason in list(reasons.items())[:MAX_LISTED_FAILURES]]
        if len(reasons) > MAX_LISTED_FAILURES:
            lines.append(f"... and {len(reasons) - MAX_LISTED_FAILURES:,} more.")
        lines.append("Replace these files, or remove them from the input.")
        super().__init__("\n".join(lines))

    def __reduce__(self) -> tuple[type, tuple[dict[str, str], bool]]:
        """Pickle the constructor's arguments. By default an exception is rebuilt from its message."""
        return type(self), (self.reasons, self.is_complete)


def read_cuhk03_image(archive_path: str, member: str) -> Image.Image:
    """Read one image, such as `labeled/1_001_1_01.png`, from CUHK03's MAT file."""
    import h5py

    box_type, filename = member.split("/")
    camera_pair, identity, _, image_number = map(int, filename.removesuffix(".png").split("_"))
    with h5py.File(archive_path, "r") as archive:
        # MATLAB stores every array with its axes reversed, and a cell array as HDF5 references.
        image_references = archive[archive[box_type][0, camera_pair - 1]]
        pixels = archive[image_references[image_number - 1, identity - 1]][()]
        return Image.fromarray(np.ascontiguousarray(pixels.T))


def scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a grayscale image of more than 8 bits, which Pillow would clip. Its maximum determines the range."""
    values = np.asarray(image)
    range_limits = (1, 255) if image.mode == "F" else (255, 4095, 65535)
    for limit in range_limits:
        if values.min() >= 0 and values.max() <= limit:
            return Image.fromarray((values * (255 / limit)).round().astype(np.uint8))
    raise ScoreError(
        f"its values run from {values.min():g} to {values.max():g}, outside [0, {range_limits[-1]}]; "
        "save it with 8 bits per channel"
    )


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to 8-bit RGB, and apply its EXIF orientation.

    Args:
        image: An image in any of Pillow's modes.

    Returns:
        The upright RGB image.

    Raises:
        ScoreError: If it has more than `MAX_PIXELS` pixels, or values that cannot be scaled to 8 bits.
    """
    if image.width * image.height > MAX_PIXELS:
        raise ScoreError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels; downscale it")
    is_16_bit_color = any(re.search(r"RGB\w?;16", str(tile[3])) for tile in getattr(image, "tile", ()))
    image = ImageOps.exif_transpose(image)
    if is_16_bit_color and np.asarray(image)[..., :3].max() < 16:  # Pillow keeps only the high byte
        raise ScoreError("it uses at most 12 of its 16 bits, which decodes as black; save it with 8 bits per channel")
    if image.mode[0] in "IF":  # integer or floating-point grayscale
        image = scale_to_8_bits(image)
    return image.convert("RGB")


def open_image(path: str) -> Image.Image:
    """Decode one image at its original size.

    Args:
        path: A file, optionally followed by `MEMBER_SEPARATOR` and an archive member or a box.

    Returns:
        The upright 8-bit RGB image, cropped to the box if there is one.
    """
    file_path, _, member = path.partition(MEMBER_SEPARATOR)
    if member and file_path.endswith(".mat"):
        return read_cuhk03_image(file_path, member)
    with warnings.catch_warnings(action="ignore"), Image.open(file_path) as source_image:
        image = convert_to_rgb(source_image)
    if member:
        left, top, width, height = map(int, member.split(","))
        image = image.crop((left, top, min(left + width, image.width), min(top + height, image.height)))
    return image


def resize_to_array(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Resize an RGB image to `size` = (h, w) with bicubic interpolation, and return it as uint8 [3, h, w]."""
    return np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC)).transpose(2, 0, 1)


def decode_block(paths: Sequence[str], size: tuple[int, int]) -> tuple[np.ndarray, dict[str, str]]:
    """Return uint8 images [n, 3, h, w], black where decoding failed, and the reason for each failure by path."""
    block = np.zeros((len(paths), 3, *size), dtype=np.uint8)
    reasons = {}
    for index, path in enumerate(paths):
        try:
            block[index] = resize_to_array(open_image(path), size)
        except Exception as error:  # decoders raise many exception types
            reasons[path] = describe_decode_error(error)
    return block, reasons


def describe_decode_error(error: Exception) -> str:
    """Return the reason for a failure, as a phrase that can follow the image's path."""
    if isinstance(error, FileNotFoundError):
        return "no such file"
    if isinstance(error, ScoreError | Image.DecompressionBombError):
        return str(error).rstrip(".")
    return f"not a readable image ({type(error).__name__})"


def decode_images(paths: Sequence[str], size: tuple[int, int]) -> Iterator[np.ndarray]:
    """Decode and resize images, in worker processes if there are many.

    Args:
        paths: Absolute paths, as `open_image` takes them.
        size: The output height and width.

    Yields:
        Blocks of at most `BLOCK_SIZE` uint8 images in the order of `paths`, [n, 3, h, w], until the first failure.

    Raises:
        ImageDecodeError: After every image has been tried, if any failed.
    """
    from joblib import Parallel, cpu_count, delayed

    reasons: dict[str, str] = {}
    num_workers = min(cpu_count(), 16) if len(paths) >= MIN_IMAGES_FOR_POOL else 1
    window_size = BLOCK_SIZE * num_workers * 8  # one window is submitted at a time, which bounds memory use
    with create_progress_bar("decoding", len(paths)) as progress_bar:
        for window_start in range(0, len(paths), window_size):
            window = paths[window_start : window_start + window_size]
            path_blocks = [window[start : start + BLOCK_SIZE] for start in range(0, len(window), BLOCK_SIZE)]
            pool = Parallel(num_workers, return_as="generator", batch_size=1)
            tasks = (delayed(decode_block)(block_paths, size) for block_paths in path_blocks)
            for block, block_reasons in pool(tasks):
                reasons |= block_reasons
                progress_bar.update(len(block))
                if not reasons:
                    yield block
    if reasons:
        raise ImageDecodeError(reasons)
