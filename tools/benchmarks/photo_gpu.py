"""The photo pipeline on a CUDA device, against the model alone and a PyTorch DataLoader.

python -m tools.benchmarks photo_gpu [--encoder NAME | --architecture dinov2-small|clip-b32] [--count N]

Runs on Python 3.12 without Dask. `--architecture` uses random weights, for machines without a network.
"""

import argparse
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision import transforms

from streamhash.photos.encoding.backend import Photo
from streamhash.photos.encoding.loading import load_encoder
from streamhash.photos.encoding.pipeline import encode_photos, read_photos

BATCH_SIZE = 256
CORE_COUNT = len(os.sched_getaffinity(0))


def save_random_checkpoint(architecture, directory):
    if architecture == "clip-b32":
        transformers.CLIPModel(transformers.CLIPConfig()).save_pretrained(directory)
        transformers.CLIPImageProcessor().save_pretrained(directory)
    else:
        config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6)
        transformers.Dinov2Model(config).save_pretrained(directory)
        transformers.BitImageProcessor(size={"shortest_edge": 256}).save_pretrained(directory)
    return directory


def write_jpeg(number, directory, originals, size, vary_size):
    """Write a random crop of a photograph. With `vary_size`, sizes and orientations differ."""
    generator = random.Random(number)
    original = originals[number % len(originals)]
    width, height = size
    exif = Image.Exif()
    if vary_size:
        width, height = (round(length * generator.uniform(0.7, 1.3)) for length in size)
        exif[0x0112] = generator.randint(1, 8)
    scale = generator.uniform(0.6, 0.99) * min(original.width / width, original.height / height)
    left = generator.uniform(0, original.width - scale * width)
    top = generator.uniform(0, original.height - scale * height)
    image = original.resize((width, height), box=(left, top, left + scale * width, top + scale * height))
    path = directory / f"{number:07}.jpg"
    image.save(path, quality=90, exif=exif if vary_size else b"")
    return str(path)


def run_pipeline(paths, encoder):
    """Read, hash, decode and encode `paths` as a build does, with EXIF columns and signatures."""
    photos = read_photos(Photo(path, size) for path, size in paths)
    return np.stack([photo.features for photo in encode_photos(photos, lambda: encoder, CORE_COUNT)])


class JpegDataset(torch.utils.data.Dataset):
    def __init__(self, paths, preprocessing):
        self.paths = paths
        geometry = preprocessing.geometry
        std = 1 / (255 * np.array(preprocessing.scale))
        self.transform = transforms.Compose(
            [
                transforms.Resize(geometry.resized_edge, transforms.InterpolationMode.BICUBIC),
                transforms.CenterCrop(geometry.output_edge),
                transforms.ToTensor(),
                transforms.Normalize(-np.array(preprocessing.offset) * std, std),
            ]
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index][0]).convert("RGB"))


def measure_rate(call, count):
    """Return the median rate of three runs, after a warm-up."""
    durations = []
    for _ in range(4):
        start_time = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start_time)
    return count / np.median(durations[1:])


def measure_data_loader(dataset, tower):
    batch_size = min(BATCH_SIZE, max(1, len(dataset) // (2 * CORE_COUNT)))
    loader = torch.utils.data.DataLoader(
        dataset, batch_size, num_workers=CORE_COUNT, pin_memory=True, persistent_workers=True
    )
    return measure_rate(
        lambda: [tower.encode_pixels(batch.to(tower.device, non_blocking=True)) for batch in loader],
        len(dataset),
    )


def compare_pipelines(paths, encoder, loader_count):
    tower = encoder.load_image_tower()
    dataset = JpegDataset(paths[:loader_count], tower.preprocessing)
    loader_rate = measure_data_loader(dataset, tower)
    pixels = dataset[0].to(tower.device).repeat(BATCH_SIZE, 1, 1, 1)
    model_rate = measure_rate(lambda: [tower.encode_pixels(pixels) for _ in range(10)], 10 * BATCH_SIZE)
    rate = measure_rate(partial(run_pipeline, paths, encoder), len(paths))
    print(f"model alone {model_rate:,.0f}/s, DataLoader {loader_rate:,.0f}/s, streamhash {rate:,.0f}/s")
    print(f"ratio to the DataLoader: {rate / loader_rate:.2f}", flush=True)


def compare_features(paths, encoder):
    reference = load_encoder(encoder, device="cpu", precision="float32")
    cosines = np.sum(run_pipeline(paths, encoder) * run_pipeline(paths, reference), axis=1)
    print(f"cosine to the CPU in float32: mean {cosines.mean():.4f}, min {cosines.min():.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default="facebook/dinov2-small")
    parser.add_argument("--architecture", choices=["dinov2-small", "clip-b32"])
    parser.add_argument("--count", type=int, default=32_768)
    parser.add_argument("--loader-count", type=int, default=16_384)
    parser.add_argument("--size", type=int, nargs=2, default=(500, 375), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--vary-size", action="store_true", help="also varies the EXIF orientation")
    arguments = parser.parse_args()
    originals = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(CORE_COUNT) as pool:
        directory = Path(temporary)
        name = arguments.encoder
        if arguments.architecture:
            name = save_random_checkpoint(arguments.architecture, directory / "model")
        write = partial(
            write_jpeg,
            directory=directory,
            originals=originals,
            size=arguments.size,
            vary_size=arguments.vary_size,
        )
        paths = [(path, os.path.getsize(path)) for path in pool.map(write, range(arguments.count))]
        encoder = load_encoder(name, device="cuda")
        mean_size = np.mean([size for _, size in paths])
        print(f"{torch.cuda.get_device_name()}, {CORE_COUNT} cores, torch {torch.__version__}")
        print(f"{len(paths):,} JPEGs of {mean_size / 1000:.0f} kB")
        compare_pipelines(paths, encoder, arguments.loader_count)
        compare_features(paths[:128], encoder)


if __name__ == "__main__":
    main()
