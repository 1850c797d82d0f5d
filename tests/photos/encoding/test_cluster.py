import os
import shutil
import signal

from distributed import Client
from support.photos import Pixels, assert_indexes_exactly, create_library

import streamhash as sh


def test_build_spreads_over_workers_and_survives_a_killed_one(tmp_path, local_cluster):
    paths = create_library(tmp_path / "photos", 40)
    paths.append(shutil.copy(paths[0], tmp_path / "photos/copy.png"))
    (tmp_path / "photos/corrupt.png").write_bytes(b"not an image")
    (process_directory := tmp_path / "processes").mkdir()

    class KilledOnce(Pixels):
        def encode_images(self, prepared):
            (process_directory / str(os.getpid())).touch()
            try:
                (tmp_path / "killed").touch(exist_ok=False)
            except FileExistsError:
                return super().encode_images(prepared)
            os.kill(os.getpid(), signal.SIGKILL)

    with local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        index = sh.build_photos(tmp_path / "index", tmp_path / "photos", encoder=KilledOnce(), client=client)

    assert_indexes_exactly(index, paths)
    assert list(sh.skipped_photos(index)) == [str(tmp_path / "photos/corrupt.png")]
    process_ids = set(map(int, os.listdir(process_directory)))
    assert len(process_ids) >= 2
    assert os.getpid() not in process_ids
