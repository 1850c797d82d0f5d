import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from support.checkpoints import CLIP_PREPROCESSING, save_tiny_clip
from support.photos import build_library_index, create_image, create_library

import streamhash as sh
from streamhash.photos import sync
from streamhash.photos.queries import can_embed_photos, can_embed_text


@pytest.fixture
def clip(tmp_path):
    return save_tiny_clip(tmp_path / "clip")


@pytest.fixture
def paths(tmp_path):
    return create_library(tmp_path / "photos", 10)


def test_text_search_equals_the_joint_models_own_similarities(tmp_path, clip, paths):
    texts = ["a red bus", "sea " * 50]
    tokenizer = transformers.AutoTokenizer.from_pretrained(clip)
    inputs = tokenizer(texts, padding="max_length", truncation=True, max_length=24, return_tensors="pt")
    images = [create_image(seed) for seed in range(10)]
    inputs |= transformers.AutoImageProcessor.from_pretrained(clip)(images, return_tensors="pt")
    with torch.no_grad():
        output = transformers.CLIPModel.from_pretrained(clip)(**inputs)
    cosines = (output.text_embeds @ output.image_embeds.T).numpy()

    index = build_library_index(tmp_path, encoder=sh.load_encoder(clip, precision="float32"))
    hits = index.search(sh.embed(index, text=texts), k=10)

    assert can_embed_photos(index) and can_embed_text(index)
    assert hits.ids[:, 0].tolist() == [paths[best] for best in cosines.argmax(axis=1)]
    np.testing.assert_allclose(hits.distances, np.sort(1 - cosines), atol=1e-3)


def test_text_query_loads_no_layer_of_the_image_tower(clip, monkeypatch):
    encoder = sh.load_encoder(clip)
    layer_class = transformers.models.clip.modeling_clip.CLIPEncoderLayer
    initialize = layer_class.__init__
    configs = []
    monkeypatch.setattr(
        layer_class, "__init__", lambda *arguments: configs.append(arguments[1]) or initialize(*arguments)
    )

    encoder.encode_texts(["a bus"])

    assert [type(config) for config in configs] == [transformers.CLIPTextConfig]


def test_sample_texts_are_stored_once_the_index_is_large_enough(tmp_path, clip, paths, monkeypatch):
    monkeypatch.setattr(sync, "_MIN_ROWS_FOR_SAMPLE_TEXTS", 11)
    index = build_library_index(tmp_path, encoder=clip)
    assert index.snapshot.sample_queries is None
    create_library(tmp_path / "photos", 11)

    sh.sync(index)

    assert index.snapshot.sample_queries.read_array("queries").shape[1] == 12


def test_moved_encoder_is_accepted_and_other_weights_are_refused(tmp_path, clip, paths):
    index = build_library_index(tmp_path, encoder=clip)
    moved = clip.rename(tmp_path / "moved")

    with pytest.raises(sh.InputError, match="no encoder directory"):
        sh.embed(index, paths[3])
    assert index.search(sh.embed(index, paths[3], encoder=moved), k=1).ids[0, 0] == paths[3]
    with pytest.raises(sh.InputError, match=r"clip, not with .*other"):
        sh.embed(index, paths[3], encoder=save_tiny_clip(tmp_path / "other", seed=1))
    save_tiny_clip(clip, seed=1)
    with pytest.raises(sh.InputError, match="weights differ"):
        sh.embed(index, paths[3])


def test_changed_preprocessing_is_refused(tmp_path, clip, paths):
    index = build_library_index(tmp_path, encoder=clip)
    (clip / "preprocessor_config.json").write_text(json.dumps(CLIP_PREPROCESSING | {"do_normalize": False}))

    with pytest.raises(sh.InputError, match=r"preprocessor_config\.json differs"):
        sh.embed(index, paths[3])


def test_encoder_pickles_without_its_weights(clip):
    encoder = sh.load_encoder(clip)
    encoder.encode_texts(["a bus"])

    assert len(pickled := pickle.dumps(encoder)) < 1000
    assert pickle.loads(pickled) is encoder


def test_pickled_weights_are_never_loaded(clip):
    (clip / "model.safetensors").rename(clip / "pytorch_model.bin")

    with pytest.raises(sh.InputError, match="safetensors"):
        sh.load_encoder(clip)


def test_code_of_a_checkpoint_is_never_run(tmp_path, clip):
    (clip / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (clip / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": classes}))

    with pytest.raises(sh.InputError, match="no code of its own"):
        sh.load_encoder(clip)

    assert not (tmp_path / "executed").exists()


def test_unavailable_device_is_refused(tmp_path, clip, paths):
    with pytest.raises(sh.InputError, match="'cuda:99' is not available"):
        build_library_index(tmp_path, encoder=clip, device="cuda:99")
