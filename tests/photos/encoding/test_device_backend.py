"""The GPU backend is independent of its device, so these tests run it on the CPU."""

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageOps
from support.checkpoints import compute_cosines, save_tiny_clip
from support.photos import create_exif, create_image, encode_image

import streamhash as sh
from streamhash.photos.encoding.backend import Photo
from streamhash.photos.encoding.jpeg import parse_baseline_header
from streamhash.photos.encoding.resampling import BICUBIC, BILINEAR, Geometry, ImageBatch
from streamhash.photos.encoding.torch_backends import DeviceBackend, HostBackend, can_decode_on_device

pytestmark = pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")


@pytest.fixture
def encoder(tmp_path):
    return sh.load_encoder(save_tiny_clip(tmp_path / "clip"), precision="float32")


def run_backend(backend_class, encoder, contents):
    photos = [Photo(str(number), content=content) for number, content in enumerate(contents)]
    arguments = [encoder.load_image_tower().preprocessing] if backend_class is DeviceBackend else []
    backend = backend_class(encoder, *arguments)
    backend.process_batch(photos)
    backend.close()
    return photos


@pytest.mark.parametrize("geometry", [Geometry(24, True, 20, BICUBIC), Geometry(16, False, 16, BILINEAR)])
def test_resampling_equals_pillow_for_every_size_and_orientation(geometry):
    generator = np.random.default_rng(0)
    arrays = [generator.integers(60, 200, (*generator.integers(9, 90, 2), 3), np.uint8) for _ in range(24)]
    orientations = [1 + index % 8 for index in range(24)]

    batch = ImageBatch([torch.from_numpy(array).permute(2, 0, 1) for array in arrays], orientations)

    for array, orientation, actual in zip(arrays, orientations, batch.resample(geometry), strict=True):
        image = Image.fromarray(array)
        image.getexif()[0x0112] = orientation
        image = ImageOps.exif_transpose(image)
        divisors = [min(image.size)] * 2 if geometry.keeps_aspect_ratio else image.size
        size = np.array(image.size) * geometry.resized_edge // divisors
        left, top = (size - geometry.output_edge) // 2
        expected = np.asarray(image.resize(size.tolist(), geometry.resample))[top:, left:]
        expected = expected[: geometry.output_edge, : geometry.output_edge]
        assert np.abs(actual.permute(1, 2, 0).numpy() - expected).max() <= 2


def test_only_complete_baseline_ycbcr_jpegs_are_decoded_on_the_device():
    image = create_image(0)
    jpeg = encode_image(image)
    other_files = [
        encode_image(image, progressive=True),
        encode_image(image, keep_rgb=True),
        encode_image(image, xmp=b'<x tiff:Orientation="6"/>'),
        encode_image(image.convert("CMYK")),
        encode_image(image.resize((900, 10))),
        encode_image(image, "PNG"),
        *(jpeg[:length] for length in range(len(jpeg))),
    ]

    assert parse_baseline_header(jpeg + b"trailing video")[:2] == (96, 64)
    assert not any(map(parse_baseline_header, other_files))


def test_device_backend_equals_the_host_backend(encoder):
    exifs = [create_exif(Orientation=orientation, Model="X100") for orientation in range(1, 9)]
    contents = [
        encode_image(create_image(seed, (90 + seed, 70)), exif=exif) for seed, exif in enumerate(exifs)
    ]
    contents += [encode_image(create_image(0), "PNG"), contents[0][:-200], b"not an image"]

    actual, expected = (run_backend(backend, encoder, contents) for backend in (DeviceBackend, HostBackend))

    assert [photo.error is None for photo in actual] == [True] * 9 + [False] * 2
    for photo, reference in zip(actual[:9], expected, strict=False):
        assert compute_cosines([photo.features.tolist()], [reference.features.tolist()]) > 0.9999
        signatures = [np.frombuffer(item.columns.pop("signature"), np.uint8) for item in (photo, reference)]
        assert np.abs(np.subtract(*signatures, dtype=int)).mean() < 1
        assert photo.columns == reference.columns


def test_probe_rejects_a_device_decoder_with_other_pixels(encoder, monkeypatch, caplog):
    check = can_decode_on_device.__wrapped__
    decode_jpeg = torchvision.io.decode_jpeg
    assert check(encoder.load_image_tower())

    monkeypatch.setattr(
        torchvision.io, "decode_jpeg", lambda *arguments: [decode_jpeg(*arguments)[0].flip(0)]
    )

    assert not check(encoder.load_image_tower())
    assert "pixels differ" in caplog.text


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_is_close_to_float32(encoder, precision):
    contents = [encode_image(create_image(seed)) for seed in range(2)]

    actual = run_backend(DeviceBackend, sh.load_encoder(encoder, precision=precision), contents)

    for photo, reference in zip(actual, run_backend(HostBackend, encoder, contents), strict=True):
        assert photo.features @ reference.features > 0.999


def test_file_that_the_device_decoder_rejects_goes_to_pillow(encoder, monkeypatch):
    contents = [encode_image(create_image(seed)) for seed in range(7)]
    decode_jpeg = torchvision.io.decode_jpeg

    def reject_one_file(files, *arguments):
        if any(file.numpy().tobytes() == contents[4] for file in files):
            raise RuntimeError("nvjpegDecodeBatched failed")
        return decode_jpeg(files, *arguments)

    expected = run_backend(DeviceBackend, encoder, contents)
    monkeypatch.setattr(torchvision.io, "decode_jpeg", reject_one_file)
    actual = run_backend(DeviceBackend, encoder, contents)

    np.testing.assert_allclose(
        [photo.features for photo in actual], [photo.features for photo in expected], atol=1e-2
    )


@pytest.mark.parametrize("backend_class", [DeviceBackend, HostBackend])
def test_running_out_of_device_memory_halves_the_batch(encoder, monkeypatch, backend_class):
    contents = [encode_image(create_image(seed), "PNG" if seed % 2 else "JPEG") for seed in range(12)]
    expected = run_backend(backend_class, encoder, contents)
    tower = encoder.load_image_tower()
    encode_pixels = tower.encode_pixels
    batch_sizes = []

    def encode_small_batches(pixel_values):
        batch_sizes.append(len(pixel_values))
        if len(pixel_values) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return encode_pixels(pixel_values)

    monkeypatch.setattr(tower, "encode_pixels", encode_small_batches)
    actual = run_backend(backend_class, encoder, contents)

    assert batch_sizes == [12, 6, 3, 3, 3, 3]
    np.testing.assert_allclose(
        [photo.features for photo in actual], [photo.features for photo in expected], atol=1e-5
    )
