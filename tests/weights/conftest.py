from types import SimpleNamespace

import pytest

import callboard
from tests.support import save_random_checkpoint
from tests.weights.kit import save_adapter


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    """A model with biases, its oracle, and the folders of two adapters for it."""
    folder = tmp_path_factory.mktemp("base")
    oracle = save_random_checkpoint(folder, attention_bias=True, mlp_bias=True)
    save_adapter(folder / "a", oracle, seed=1)
    save_adapter(folder / "b", oracle, seed=2, r=20, target_modules=["v_proj", "up_proj"])
    model = callboard.load_model(folder, device="cpu")
    return SimpleNamespace(
        folder=folder, oracle=oracle, model=model, a=folder / "a", b=folder / "b"
    )
