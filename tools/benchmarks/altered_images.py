"""Image sets with known copies: tiles of photographs and clip art, with randomly altered versions.

Needs Debian's openclipart-png, plasma-workspace-wallpapers, mate-backgrounds, lomiri-wallpapers-16.04 and
lomiri-wallpapers-20.04. Each domain has a "tune" and a "test" split, which share no photograph or drawing.
A file is named SOURCE-ALTERATION.EXTENSION, and two files are copies if they have the same SOURCE.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

DOMAINS = ("photographs", "clip-art")
SPLITS = ("tune", "test")
_LONGEST_EDGE = 512
_DRAWING_COUNT = 120
_COPIES_PER_SOURCE = 4
# A 3 x 2 grid, and two tiles that each overlap four of those by a quarter.
_TILE_ORIGINS = [*((column, row) for column in range(3) for row in range(2)), (0.5, 0.5), (1.5, 0.5)]
_WORDS = ("summer", "holiday", "stock", "photo", "2019", "sample", "when", "you", "see", "studio")


def resize(image, rng):
    return ImageOps.scale(image, rng.uniform(0.3, 0.7))


def make_thumbnail(image, rng):
    return ImageOps.scale(image, rng.uniform(64, 128) / max(image.size))


def recompress(image, _rng):
    return image  # saved at a low JPEG quality


def crop(image, rng):
    size = np.array(image.size)
    extent = rng.uniform(0.65, 0.95, 2)
    origin = rng.uniform(0, 1 - extent)
    return image.crop((*(size * origin), *(size * (origin + extent))))


def add_border(image, rng):
    margins = np.array(image.size) * rng.uniform(0.03, 0.15) * [(1, 1), (0, 1), (1, 0)][rng.integers(3)]
    color = ["black", "white", tuple(rng.integers(0, 256, 3).tolist())][rng.integers(3)]
    return ImageOps.expand(image, tuple(margins.astype(int).tolist()), color)


def mirror(image, _rng):
    return ImageOps.mirror(image)


def rotate(image, rng):
    return image.rotate(90 * int(rng.integers(1, 4)), expand=True)


def convert_to_grayscale(image, _rng):
    return image.convert("L").convert("RGB")


def change_brightness(image, rng):
    image = ImageEnhance.Brightness(image).enhance(rng.uniform(1.15, 1.5) ** rng.choice([-1, 1]))
    return ImageEnhance.Contrast(image).enhance(rng.uniform(0.8, 1.25))


def change_color(image, rng):
    pixels = np.array(ImageEnhance.Color(image).enhance(rng.uniform(0.4, 1.8)).convert("HSV"))
    pixels[..., 0] += np.uint8(rng.integers(-20, 21) % 256)
    tinted = np.asarray(Image.fromarray(pixels, "HSV").convert("RGB")) * rng.uniform(0.85, 1.15, 3)
    return Image.fromarray(tinted.clip(0, 255).astype(np.uint8))


def add_caption(image, rng):
    image = image.copy()
    draw = ImageDraw.Draw(image)
    height = image.height * rng.uniform(0.1, 0.18)
    top = rng.choice([0, image.height - height])
    if rng.random() < 0.5:
        draw.rectangle((0, top, image.width, top + height), "black")
    font = ImageFont.load_default(max(6, 0.65 * height))
    text = " ".join(rng.choice(_WORDS, 3)).upper()
    draw.text(
        (image.width / 2, top + height / 2), text, "white", font, "mm", stroke_width=2, stroke_fill="black"
    )
    return image


def add_watermark(image, rng):
    overlay = Image.new("RGBA", image.size, (255, 255, 255, 0))
    font = ImageFont.load_default(max(6, image.width * rng.uniform(0.07, 0.14)))
    center = tuple(np.array(image.size) * rng.uniform(0.3, 0.75, 2))
    color = (255, 255, 255, int(rng.uniform(90, 180)))
    ImageDraw.Draw(overlay).text(center, "© " + " ".join(rng.choice(_WORDS, 2)), color, font, "mm")
    overlay = overlay.rotate(int(rng.choice([0, 30])), Image.Resampling.BILINEAR)
    return Image.alpha_composite(image.convert("RGBA"), overlay).convert("RGB")


_SINGLE_ALTERATIONS = {
    "resized": resize,
    "thumbnail": make_thumbnail,
    "recompressed": recompress,
    "cropped": crop,
    "border": add_border,
    "mirrored": mirror,
    "rotated": rotate,
    "grayscale": convert_to_grayscale,
    "brightness": change_brightness,
    "color": change_color,
    "caption": add_caption,
    "watermark": add_watermark,
}


def combine_alterations(image, rng):
    for name in rng.choice(list(_SINGLE_ALTERATIONS), 2, replace=False):
        image = _SINGLE_ALTERATIONS[name](image, rng)
    return image


ALTERATIONS = _SINGLE_ALTERATIONS | {"combined": combine_alterations}


def list_photographs():
    paths = [
        *Path("/usr/share/backgrounds").glob("*_by_*.jpg"),
        *Path("/usr/share/backgrounds/mate/nature").glob("*.jpg"),
        *Path("/usr/share/wallpapers").glob("*/contents/images/2560x1600.jpg"),
    ]
    return sorted(paths)


def load_tiles(split_index):
    for path in list_photographs()[split_index::2]:
        with Image.open(path) as file:
            file.draft("RGB", (3 * _LONGEST_EDGE, 2 * _LONGEST_EDGE))
            image = file.convert("RGB")
        tile_size = np.array(image.size) // (3, 2)
        for origin in map(np.array, _TILE_ORIGINS):
            yield image.crop(np.concatenate([origin * tile_size, (origin + 1) * tile_size]).tolist())


def load_drawings(split_index, rng):
    paths = sorted(
        path for path in Path("/usr/share/openclipart/png").rglob("*.png") if not path.is_symlink()
    )
    paths = [path for path in paths if 2_000 < path.stat().st_size < 200_000]
    for path in rng.choice(paths[split_index::2], _DRAWING_COUNT, replace=False):
        with Image.open(path) as file:
            drawing = file.convert("RGBA")
        yield Image.alpha_composite(Image.new("RGBA", drawing.size, "white"), drawing).convert("RGB")


def write_image_set(output_directory, domain, split):
    """Write every source image, and altered copies of half of them."""
    split_index = SPLITS.index(split)
    rng = np.random.default_rng([DOMAINS.index(domain), split_index])
    output_directory.mkdir(parents=True)
    images = load_tiles(split_index) if domain == "photographs" else load_drawings(split_index, rng)
    for source, image in enumerate(images):
        image.thumbnail((_LONGEST_EDGE, _LONGEST_EDGE))
        image.save(output_directory / f"{source}-original.jpg", quality=95)
        if rng.random() < 0.5:
            continue
        for name in rng.choice(list(ALTERATIONS), _COPIES_PER_SOURCE, replace=False):
            quality = int(rng.integers(15, 50)) if name == "recompressed" else 88
            ALTERATIONS[name](image, rng).save(output_directory / f"{source}-{name}.jpg", quality=quality)
