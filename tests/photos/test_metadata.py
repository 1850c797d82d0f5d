import io
from datetime import datetime

import pytest
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational
from support.photos import create_exif, create_image, encode_image

from streamhash.photos.metadata import parse_exif


def round_trip(exif):
    return parse_exif(Image.open(io.BytesIO(encode_image(create_image(0), exif=exif))).getexif)


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("2021:06:05 14:30:09", datetime(2021, 6, 5, 14, 30, 9)),
        ("2021-06-05T14:30:09+02:00", datetime(2021, 6, 5, 14, 30, 9)),
        ("2021/6/5", datetime(2021, 6, 5)),
        ("0000:00:00 00:00:00", datetime(2023, 1, 1)),
        ("    :  :     :  :  ", datetime(2023, 1, 1)),
    ],
)
def test_taken_at_prefers_a_valid_original_date(tag, expected):
    exif = create_exif(DateTime="2023:01:01 00:00:00")
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = tag

    assert round_trip(exif).taken_at == expected


@pytest.mark.parametrize(
    ("make", "model", "expected"),
    [
        ("Apple", "iPhone 15", "Apple iPhone 15"),
        ("NIKON CORPORATION", "NIKON D90 ", "NIKON D90"),
        ("", "", None),
    ],
)
def test_camera_names_the_make_once(make, model, expected):
    assert round_trip(create_exif(Make=make, Model=model)).camera == expected


@pytest.mark.parametrize(
    ("gps", "expected"),
    [
        ({1: "S", 2: (33.0, 52.0, 12.0), 3: "W", 4: (70.0, 30.0, 0.0)}, (-33.87, -70.5)),
        ({1: "N", 2: (0.0, 0.0, 0.0), 3: "E", 4: (0.0, 0.0, 0.0)}, (None, None)),
        ({1: "N", 2: (IFDRational(0, 0),) * 3, 3: "E", 4: (1.0, 0.0, 0.0)}, (None, None)),
        ({1: "N", 2: (10.0, 0.0, 0.0)}, (None, None)),
    ],
)
def test_position_is_in_signed_degrees_or_absent(gps, expected):
    exif = create_exif(Make="Apple")
    exif.get_ifd(ExifTags.IFD.GPSInfo).update(gps)

    metadata = round_trip(exif)

    assert (metadata.latitude, metadata.longitude) == pytest.approx(expected)
