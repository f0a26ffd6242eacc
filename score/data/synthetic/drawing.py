"""Draw one synthetic pedestrian. No real person is depicted."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

WIDTH = 32
HEIGHT = 64

Color = tuple[int, ...]
Point = tuple[float, float]


@dataclass(frozen=True)
class Person:
    """The features of an identity that do not depend on its clothes.

    Attributes:
        height_scale: The relative body height.
        width_scale: The relative body width.
        head_scale: The relative head radius.
        hair_length: The hair's length in head radii.
        hair_color: RGB.
        skin_color: RGB.
        shoe_color: RGB.
    """

    height_scale: float
    width_scale: float
    head_scale: float
    hair_length: float
    hair_color: Color
    skin_color: Color
    shoe_color: Color


@dataclass(frozen=True)
class Outfit:
    """One set of clothes.

    Attributes:
        top_color: RGB.
        pattern_color: RGB.
        trousers_color: RGB.
        pattern: The pattern on the top: 0 for none, 1 for horizontal stripes, 2 for a vertical stripe, 3 for a logo.
        sleeve_length: The fraction of the arm that is covered.
        trousers_length: The fraction of the leg that is covered.
    """

    top_color: Color
    pattern_color: Color
    trousers_color: Color
    pattern: int
    sleeve_length: float
    trousers_length: float


@dataclass(frozen=True)
class Camera:
    """The background and the imaging properties of one camera.

    Attributes:
        wall_color: The mean RGB color of the upper background, [3].
        floor_color: The mean RGB color of the lower background, [3].
        channel_gains: The RGB gains of the lighting, [3].
        zoom: The scale of the pedestrian.
        noise_std: The standard deviation of the pixel noise.
    """

    wall_color: np.ndarray
    floor_color: np.ndarray
    channel_gains: np.ndarray
    zoom: float
    noise_std: float


def to_color(values: np.ndarray) -> Color:
    """Clip and truncate RGB values [3] to integers from 0 to 255."""
    return tuple(np.clip(values, 0, 255).astype(int).tolist())


def draw_background(camera: Camera, rng: np.random.Generator) -> Image.Image:
    """Create a canvas of twice the output size, with a wall, a floor and three rectangles of clutter."""
    canvas = Image.new("RGB", (2 * WIDTH, 2 * HEIGHT), to_color(camera.wall_color + rng.normal(0, 10, 3)))
    draw = ImageDraw.Draw(canvas)
    floor_y = rng.uniform(60, 100)
    draw.rectangle((0, floor_y, 64, 128), to_color(camera.floor_color + rng.normal(0, 10, 3)))
    for left, top in rng.uniform((-10, -10), (60, 110), (3, 2)):
        right = left + rng.uniform(5, 25)
        bottom = top + rng.uniform(8, 40)
        draw.rectangle((left, top, right, bottom), to_color(camera.wall_color + rng.normal(0, 30, 3)))
    return canvas


def draw_body(draw: ImageDraw.ImageDraw, person: Person, outfit: Outfit, zoom: float, rng: np.random.Generator) -> None:
    """Draw the limbs, torso and head in a random pose and position."""
    body_height = 118 * person.height_scale * zoom * rng.uniform(0.96, 1.04)
    center_x = 32 + rng.normal(0, 2)
    ground_y = 124 + rng.normal(0, 1.5)
    half_width = 0.125 * body_height * person.width_scale * rng.uniform(0.85, 1)  # narrower when turned
    head_top_y = ground_y - body_height
    head_radius = 0.09 * body_height * person.head_scale
    shoulder_y = head_top_y + 2 * head_radius
    hip_y = ground_y - 0.46 * body_height
    foot_offset = rng.uniform(0, 0.07 * body_height)
    hand_offset = rng.uniform(0, 0.06 * body_height)

    def draw_limb(start: Point, end: Point, clothes_color: Color, covered_fraction: float, width: float) -> None:
        hem_x = start[0] + covered_fraction * (end[0] - start[0])
        hem_y = start[1] + covered_fraction * (end[1] - start[1])
        draw.line((start, end), person.skin_color, round(0.85 * width))
        draw.line((start, (hem_x, hem_y)), clothes_color, round(width))

    for side in (-1, 1):
        hip = (center_x + side * 0.5 * half_width, hip_y)
        foot_x = center_x + side * (0.5 * half_width + foot_offset)
        draw_limb(hip, (foot_x, ground_y - 6), outfit.trousers_color, outfit.trousers_length, 0.9 * half_width)
        draw.ellipse((foot_x - 7, ground_y - 12, foot_x + 7, ground_y), person.shoe_color)
        shoulder = (center_x + side * 1.1 * half_width, shoulder_y + 2)
        hand = (center_x + side * (1.25 * half_width + hand_offset), hip_y + 4)
        draw_limb(shoulder, hand, outfit.top_color, outfit.sleeve_length, 0.5 * half_width)

    draw.rounded_rectangle((center_x - half_width, shoulder_y, center_x + half_width, hip_y + 2), 3, outfit.top_color)
    if outfit.pattern == 1:
        for y in np.linspace(shoulder_y + 5, hip_y - 6, 3):
            draw.rectangle((center_x - half_width, y, center_x + half_width, y + 3), outfit.pattern_color)
    elif outfit.pattern == 2:
        stripe_box = (center_x - 0.3 * half_width, shoulder_y, center_x + 0.3 * half_width, hip_y)
        draw.rectangle(stripe_box, outfit.pattern_color)
    elif outfit.pattern == 3:
        logo_box = (center_x - 0.6 * half_width, shoulder_y + 8, center_x + 0.6 * half_width, shoulder_y + 22)
        draw.ellipse(logo_box, outfit.pattern_color)

    hair_bottom_y = head_top_y + head_radius * person.hair_length
    hair_box = (center_x - 1.15 * head_radius, head_top_y - 1, center_x + 1.15 * head_radius, hair_bottom_y)
    draw.rounded_rectangle(hair_box, 0.5 * head_radius, person.hair_color)
    face_x = center_x + rng.uniform(-0.25, 0.25) * head_radius
    face_box = (face_x - 0.8 * head_radius, head_top_y + 0.6 * head_radius, face_x + 0.8 * head_radius, shoulder_y + 1)
    draw.ellipse(face_box, person.skin_color)


def draw_pedestrian(person: Person, outfit: Outfit, camera: Camera, rng: np.random.Generator) -> Image.Image:
    """Render one image with a random background, pose, position, occlusion and exposure.

    Args:
        person: The identity.
        outfit: Its clothes.
        camera: The camera.
        rng: The random number generator.

    Returns:
        An RGB image of `HEIGHT` x `WIDTH` pixels.
    """
    canvas = draw_background(camera, rng)
    draw = ImageDraw.Draw(canvas)
    draw_body(draw, person, outfit, camera.zoom, rng)
    if rng.random() < 0.3:  # occlusion
        left, top = rng.uniform((-10, 30), (50, 110))
        draw.rectangle((left, top, left + 26, top + 36), to_color(camera.floor_color + rng.normal(0, 35, 3)))

    exposure = rng.uniform(0.8, 1.2) * rng.uniform(0.92, 1.08, 3)
    pixels = np.asarray(canvas.reduce(2)) * (camera.channel_gains * exposure)
    noise = rng.normal(0, camera.noise_std, (HEIGHT, WIDTH, 1))
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))
