import functools
import hashlib
import http.server
import importlib.util
import json
import sys
import threading
import time

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from huggingface_hub import constants
from safetensors.numpy import save_file

import dpshift
import plain_loop
import tiny_models
from dpshift import DpshiftError
from dpshift.models.pretrained import architectures, language, tuning
from tiny_models import PIXELS, TOKENS

EXPECTED = json.loads(tiny_models.EXPECTED.read_text())


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def tiny(kind):
        return dpshift.load_pretrained(tiny_models.write(kind, tmp_path_factory.mktemp(kind)))

    return tiny


@pytest.mark.parametrize("kind", architectures.FAMILIES)
def test_each_type_computes_what_transformers_does(kind, tiny):
    model, expected = tiny(kind), EXPECTED[kind]
    x = PIXELS if model.image_size else TOKENS
    np.testing.assert_allclose(model.features(x), expected["features"], atol=2e-5)
    if "losses" in expected:
        np.testing.assert_allclose(language.losses(model, x, 7), expected["losses"], atol=2e-5)


@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_another_image_size_resamples_the_positions_as_transformers_does(kind, tiny):
    model = dpshift.load_pretrained(tiny(kind).files.folder, image_size=12)
    larger = np.tile(PIXELS, (1, 2, 2, 1))[:, :12, :12]
    np.testing.assert_allclose(model.features(larger), EXPECTED[kind]["larger"], atol=2e-5)
    with pytest.raises(DpshiftError, match="multiple of that, such as 12"):
        dpshift.load_pretrained(model.files.folder, image_size=10)


def test_a_cut_text_keeps_an_encoder_s_closing_mark_and_does_not_end_for_a_language_model(tiny):
    texts = ["the film was very good", "bad wine", ""]
    short = [[0, 5, 3, 2, -1], [0, 2, -1, -1, -1]]
    assert tiny("bert").tokens(texts, 5).tolist() == [[0, 7, 8, 10, 2], *short]
    assert tiny("gpt2").tokens(texts, 5).tolist() == [[0, 7, 8, 10, 11], *short]


def test_a_text_s_features_do_not_depend_on_the_other_rows(tiny):
    texts = ["good film", "a very " * 15 + "bad meal", "bad"]
    alone = np.vstack([tiny("bert").features([text]) for text in texts])
    np.testing.assert_array_equal(tiny("bert").features(texts), alone)


@pytest.mark.parametrize(
    ("kind", "x", "message"),
    [
        ("bert", "one text", "a list of them"),
        ("bert", ["good", np.nan], "row 1 is a float"),
        ("bert", PIXELS, "reads texts"),
        ("bert", TOKENS + 12, "its own tokenizer"),
        ("bert", TOKENS[:, ::-1], "rows from its `tokens`"),
        ("vit", ["good"], "reads images"),
        ("vit", PIXELS / 100, "floats from 0 to 1"),
        ("vit", PIXELS.transpose(0, 3, 1, 2), "height, width"),
    ],
)
def test_inputs_of_the_wrong_kind_are_refused(kind, x, message, tiny):
    with pytest.raises(DpshiftError, match=message):
        tiny(kind).features(x)


def trainable(tiny, kind, method):
    """A model in the middle of training, where no gradient is zero, with its rows and loss."""
    base = tiny(kind)
    model = base.tunable(None if kind == "gpt2" else 3, method)
    params = nnx.state(model, nnx.Param)
    nnx.update(model, jax.tree.map(lambda p: p + plain_loop.normal(*p.shape) / 10, params))
    x = np.concatenate([PIXELS, PIXELS // 2]) if kind == "vit" else np.vstack([TOKENS, TOKENS])
    if kind != "vit":
        x[2:, 1] = 6
    loss = tuning.own_loss if kind == "gpt2" else optax.softmax_cross_entropy_with_integer_labels
    return model, x, np.array([0, 1, 2, 0]), loss


@pytest.mark.parametrize("method", tuning.METHODS)
@pytest.mark.parametrize("kind", ["bert", "gpt2", "vit"])
def test_one_step_equals_a_plain_loop_over_examples(kind, method, tiny):
    model, x, y, loss = trainable(tiny, kind, method)
    structure, params, constants = nnx.split(model, nnx.Param, ...)

    @jax.jit
    @jax.grad
    def grad(params, row, label):
        return loss(nnx.merge(structure, params, constants, copy=True)(row[None])[0], label)

    grads = np.array([plain_loop.flat(grad(params, *row)) for row in zip(x, y, strict=True)])
    norms = np.linalg.norm(grads, axis=1)
    clip = float(np.median(norms))
    expected = np.minimum(1, clip / norms) @ grads / 4

    plan = dpshift.Plan(num_examples=4, batch_size=4, steps=1, noise_multiplier=0, clip_norm=clip)
    options = {"plan": plan, "optimizer": optax.sgd(100.0), "loss": loss}
    trained = dpshift.train(jax.random.key(0), model, (x, y), **options)
    moved = (plain_loop.flat(params) - plain_loop.flat(trained.variables["params"])) / 100
    assert np.linalg.norm(moved - expected) < 1e-4 * np.linalg.norm(expected)
    assert jax.tree.all(jax.tree.map(np.array_equal, trained.variables["constants"], constants))


@pytest.mark.parametrize("method", tuning.METHODS)
def test_tuning_starts_at_the_pretrained_model_and_merges_into_its_tensors(method, tiny):
    base = tiny("gpt2")
    start = base.tunable(None, method).weights()
    assert all(np.array_equal(start[name], tensor) for name, tensor in base.weights.items())
    model, x, _, _ = trainable(tiny, "gpt2", method)
    merged = language.losses(base.with_weights(model.weights()), x, 7)
    np.testing.assert_allclose(merged, nnx.jit(lambda m: m(x))(model), rtol=1e-5)
    assert abs(merged - language.losses(base, x, 7)).max() > 1e-3


@pytest.mark.parametrize("method", ["lora", "whole"])
@pytest.mark.parametrize("size", [1 / 8, 1 / 64])
def test_noise_changes_small_weights_by_no_larger_a_share(method, size, tiny):
    """DINOv2's weights are small, and noise that suits BERT's would leave nothing of them."""
    base = tiny("dinov2").with_weights({n: size * w for n, w in tiny("dinov2").weights.items()})
    model = base.tunable(2, method)
    params = nnx.state(model, nnx.Param)
    nnx.update(model, jax.tree.map(lambda p: p + plain_loop.normal(*p.shape) / 10, params))
    before = {name: w for name, w in base.weights.items() if w.ndim == 2}
    after = model.weights()
    shares = [np.linalg.norm(after[n] - w) / np.linalg.norm(w) for n, w in before.items()]
    assert 0.01 < min(shares) < max(shares) < 0.08


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama", "qwen3", "dinov2"])
def test_lora_adapts_each_dense_layer_and_writes_out_no_gradient_of_one(kind, tiny):
    base = tiny(kind)
    structure, params, constants = nnx.split(base.tunable(2, "lora", 2), nnx.Param, ...)

    def loss(params, row):
        return nnx.merge(structure, params, constants, copy=True)(row[None]).sum()

    routes = dpshift.clipping_routes(loss, params, PIXELS if base.image_size else TOKENS)
    layers = {"gpt2": 4, "llama": 7, "qwen3": 7}.get(kind, 6)
    assert [route for name, route in routes.items() if "lora" in name] == ["dense"] * 2 * layers


def test_shards_with_a_head_s_prefix_load_as_the_same_model(tiny, tmp_path):
    folder, places = tiny_models.write("bert", tmp_path), {}
    (folder / "model.safetensors").unlink()
    tensors = [*tiny_models.weights("bert").items(), ("classifier.bias", np.ones(2, np.float32))]
    for shard in range(2):
        part = {f"bert.{name}": tensor for name, tensor in tensors[shard::2]}
        save_file(part, folder / f"{shard}.safetensors")
        places |= dict.fromkeys(part, f"{shard}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert dpshift.load_pretrained(folder).digest == tiny("bert").digest


def refusal(name):
    with pytest.raises(DpshiftError) as caught:
        dpshift.load_pretrained(name)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "t5"}, "choose a model of type bert,"),
        ({"hidden_act": "relu"}, "computes only 'gelu'"),
        ({"num_hidden_layers": 2}, "do not make a bert model (no 'encoder.layer.1."),
        ({"intermediate_size": 8}, "do not make a bert model"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(settings, message, tmp_path):
    assert message in refusal(tiny_models.write("bert", tmp_path, **settings))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(name, tmp_path):
    path = tiny_models.write("bert", tmp_path) / name
    path.write_bytes(path.read_bytes()[:-9])
    assert f"{path} is damaged" in refusal(tmp_path)
    path.unlink()
    assert f"has no {name}" in refusal(tmp_path)


@pytest.mark.parametrize("module", ["keras", "keras_hub", "tokenizers", "safetensors"])
def test_a_missing_extra_names_the_command_that_installs_it(module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    message = refusal(tiny_models.write("bert", tmp_path))
    assert message == f"pretrained models need {module}; run `pip install 'dpshift[pretrained]'`"


def test_an_installed_tensorflow_is_not_started_and_can_still_be_imported(tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("tensorflow", "keras_hub"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with architectures._without_tensorflow(), pytest.raises(ImportError):
        importlib.import_module("tensorflow")
    assert importlib.util.find_spec("tensorflow").origin == str(tmp_path / "tensorflow.py")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hugging Face on the loopback address that has one model, and an empty cache."""
    folder, commit = tiny_models.write("bert", tmp_path / "served"), "c" * 40

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path, files = self.path.partition("?")[0], sorted(folder.iterdir())
            if "/tree/" in path:
                listed = [
                    {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": f.stem}
                    for f in files
                ]
                body = json.dumps(listed).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": file.name} for file in files]
                body = json.dumps({"id": "tiny/bert", "sha": commit, "siblings": siblings}).encode()
            else:
                body = (folder / path.rpartition("/")[2]).read_bytes()
            self.send_response(200 if "/tiny/bert" in path else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def close():
            server.shutdown()
            server.server_close()

        yield close
        close()


def test_a_model_is_downloaded_by_name_and_then_needs_no_network(hub, tiny):
    model = dpshift.load_pretrained("tiny/bert")
    assert (str(model.files), model.digest) == (f"tiny/bert@{'c' * 40}", tiny("bert").digest)
    hub()
    assert dpshift.load_pretrained("tiny/bert").digest == model.digest


def test_a_wrong_name_says_to_check_it(hub, tmp_path):
    for name in ("tiny/bret", "not a name"):
        assert f"{name} is no folder, and no model" in refusal(name)
        assert "check the name" in refusal(name)
    assert "there is no folder" in refusal(str(tmp_path / "absent"))


@pytest.mark.parametrize("has_settings", [False, True])
def test_no_network_says_to_check_it_or_to_name_a_folder(has_settings, hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
    if has_settings:  # the connection is lost before the weights
        dpshift.models.pretrained.hub.ModelFiles.of("tiny/bert")
    hub()
    assert "cannot get tiny/bert from Hugging Face" in (message := refusal("tiny/bert"))
    assert "check the connection, or name a folder" in message
