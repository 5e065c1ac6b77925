"""The features of a text encoder and of a vision transformer, and studies on them."""

import numpy as np
import pytest

import dpshift
from dpshift import DpshiftError, pretrained_features, run_study
from dpshift.models import features


def real(inputs, model, **options):
    try:
        return pretrained_features(inputs, model=model, **options)
    except DpshiftError as error:
        if "cannot get" not in str(error):
            raise
        pytest.skip("needs Hugging Face, or a cached copy of the model")


def test_the_real_sentence_encoder_puts_like_texts_together():
    texts = ["The film was wonderful.", "A great movie!", "The invoice is overdue.", ""]
    found = real(texts, features.TEXT_MODEL)
    assert found.shape == (4, 384)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, rtol=1e-5)
    assert found[0] @ found[1] > 0.6 > 0.2 > found[0] @ found[2]


def test_the_real_dinov2_takes_other_channels_as_grey_images():
    images = np.random.default_rng(0).integers(256, size=(3, 9, 9, 2), dtype=np.uint8)
    found = real(images, "facebook/dinov2-small", size=14)
    grey = real(images[..., 1], "facebook/dinov2-small", size=14)
    assert (found.shape, grey.shape) == ((3, 768), (3, 384))
    second = found[:, 384:] / np.linalg.norm(found[:, 384:], axis=1, keepdims=True)
    np.testing.assert_allclose(second, grey, atol=1e-5)


@pytest.fixture
def reviews(tmp_path):
    """Only the order of the letters tells the label, so no bag of these words could."""
    rng = np.random.default_rng(0)
    rows = [f"{'ab'[n % 2]}{n}x film,{rng.normal():.3f},{n % 2}\n" for n in range(400)]
    (path := tmp_path / "reviews.csv").write_text("".join(["review,price,liked\n", *rows]))
    return {"name": str(path), "label": "liked", "text": "review"}


def test_a_study_s_texts_get_the_encoder_s_features_beside_the_other_columns(text_model, reviews):
    settings = {"study": "label", "seeds": 0, "methods": "erm", "erm.learning_rate": 0.3}
    results = run_study(settings | {"data": reviews, "features.model": text_model})
    table = results.table
    assert table.value[(table.method == "erm") & (table.metric == "accuracy")].min() == 1
    assert "There are 9 inputs" in results.record["about"]
    assert "Texts, by a frozen encoder: review." in results.record["about"]


def test_other_weights_of_a_text_encoder_get_no_stale_results(text_model, reviews, tmp_path):
    settings = {"study": "label", "seeds": 0, "methods": "erm", "erm.learning_rate": 0.3}
    settings |= {"data": reviews, "features.model": text_model}
    run_study(settings, tmp_path / "out")
    (tmp_path / "encoder" / "weights").write_text("2")
    with pytest.raises(DpshiftError, match="differs"):
        run_study(settings, tmp_path / "out")


def test_a_model_for_another_kind_of_input_is_named(text_model, reviews):
    with pytest.raises(DpshiftError, match="reads texts, and digits holds numbers"):
        run_study({"study": "label", "features.model": text_model})
    with pytest.raises(DpshiftError, match="for texts name a text encoder"):
        run_study({"study": "label", "features.model": "scatternet", "data": reviews})
    data = reviews | {"text": (), "drop": "review"}
    with pytest.raises(DpshiftError, match="no column of text"):
        run_study({"study": "label", "features.model": text_model, "data": data})
    with pytest.raises(DpshiftError, match="several parts"):
        pretrained_features({"title": ["a"], "body": ["b"]}, model=text_model)


def test_any_function_can_encode_a_dataset_s_texts(reviews):
    def load(encoder):
        return dpshift.load_dataset(
            reviews["name"], label="liked", text=["review"], text_encoder=encoder
        )

    train = load(lambda texts: np.array([[text[0] == "b"] for text in texts], float)).train
    np.testing.assert_array_equal(train.x[:][:, -1], train.y)
    with pytest.raises(DpshiftError, match="a row of floats for each"):
        load(lambda texts: texts)
