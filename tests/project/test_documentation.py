"""Every example in the docstrings, the README and docs/ runs, and prints what it shows.

The blocks of one page share a namespace. A block that holds `>>>` is a doctest. One that follows
the line `<!-- needs: cuda -->` runs only with a GPU. `boosters` likewise stands for LightGBM
and XGBoost, and `dask`, `numba`, `torch` and `transformers` for themselves.
"""

import doctest
import importlib
import inspect
import re
import textwrap
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support import reference
from support.catalog import LINEAR_NAMES, PUBLIC_NAMES, methods_of
from support.devices import HAS_GPU
from support.optional import has_packages, import_or_skip

import cyloss
import cyloss.special

pytestmark = pytest.mark.cuda

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(
    r"^(?: *<!-- needs: (?P<needs>\w+) -->\n+)? *```(?:python|pycon)\n(?P<code>.*?)^ *```",
    re.MULTILINE | re.DOTALL,
)
AVAILABLE = {None: True, "cuda": HAS_GPU, "torch": find_spec("torch") is not None}
AVAILABLE.update(boosters=has_packages("lightgbm", "xgboost"), dask=has_packages("dask"))
AVAILABLE.update(numba=has_packages("numba"), transformers=find_spec("transformers") is not None)
PAGES = [
    page
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
    if BLOCK.search(page.read_text("utf-8"))
]


def docstrings():
    for name in cyloss.__all__:
        item = getattr(cyloss, name)
        if callable(item):
            yield name, inspect.getdoc(item) or ""
        for method in methods_of(name)[1:]:
            yield f"{name}.{method}", inspect.getdoc(getattr(item, method)) or ""
    yield "special", inspect.getdoc(cyloss.special)
    for module in cyloss.special, cyloss.boosting:
        for name in module.__all__:
            yield f"{module.__name__}.{name}", inspect.getdoc(getattr(module, name))


DOCSTRINGS = dict(docstrings())


@pytest.fixture(autouse=True)
def leave_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with np.printoptions():
        yield
    cyloss.set_num_threads(None)


def run_doctest(text, namespace, name, line=0):
    test = doctest.DocTestParser().get_doctest(text, {}, name, name, line)
    test.globs, report = namespace, []  # the parser would have copied it
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    assert not runner.run(test, out=report.append, clear_globs=False).failed, "".join(report)


def run_page(text, name):
    namespace = {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        if not AVAILABLE[block["needs"]]:
            continue
        code, line = textwrap.dedent(block["code"]), text.count("\n", 0, block.start("code"))
        if ">>>" in code:
            run_doctest(code, namespace, name, line)
        else:
            exec(compile("\n" * line + code, name, "exec"), namespace)
    return namespace


@pytest.mark.parametrize("name", [name for name, text in DOCSTRINGS.items() if ">>>" in text])
def test_docstring(name):
    run_doctest(DOCSTRINGS[name], {"np": np, "cyloss": cyloss}, name)


@pytest.mark.parametrize("library", ["dask", "torch"])
def test_the_docstrings_of_a_layer(library):
    if not AVAILABLE[library]:
        pytest.skip(f"needs {library}")
    layer = importlib.import_module(f"cyloss.{library}")
    for name in layer.__all__:
        function = getattr(layer, name)
        if name == "fuse_causal_lm_loss" and not AVAILABLE["transformers"]:
            continue
        if inspect.isclass(function):  # whose parameters are PyTorch's
            assert f"cyloss.torch.{name}(" in function.__doc__
            run_doctest(inspect.getdoc(function), {}, name)
            continue
        for each in function, *filter(inspect.isfunction, vars(function).values()):
            text = inspect.getdoc(each)
            assert [
                key for key in inspect.signature(each).parameters if f"\n{key}\n" not in text
            ] == []
            assert f"cyloss.{library}.{each.__qualname__}(" in text
            run_doctest(text, {}, name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    run_page(page.read_text("utf-8"), str(page))


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md"])
def test_every_function_is_described(page):
    text = (ROOT / page).read_text("utf-8")
    assert [name for name in [*PUBLIC_NAMES, *LINEAR_NAMES] if f"`{name}" not in text] == []


def test_the_recipes_for_policy_gradients_and_dpo_are_derivatives():
    """Along one direction, of objectives that are written out here."""
    text = (ROOT / "docs/language-models.md").read_text("utf-8").replace("float32", "float64")

    def log_probs(logits, made):
        y = reference.log_softmax(logits[:, :-1]).value
        picked = np.take_along_axis(y, made["labels"].clip(0)[..., None], -1)[..., 0]
        return picked * made["is_real"], -(np.exp(y) * y).sum(-1) * made["is_real"]

    def policy(logits, made):
        picked, entropy = log_probs(logits, made)
        return -(made["advantages"] * picked + 0.01 * entropy).sum() / made["is_real"].sum()

    def dpo(logits, made):
        gain = (log_probs(logits, made)[0] - log_probs(made["teacher_logits"], made)[0]).sum(1)
        return np.logaddexp(0, -0.1 * (gain[:2] - gain[2:])).mean()

    for objective, page in [(policy, text.partition("## DPO")[0]), (dpo, text)]:
        made = run_page(page, "recipes")
        step = 1e-5 * made["rng"].normal(size=made["logits"].shape)
        change = objective(made["logits"] + step, made) - objective(made["logits"] - step, made)
        assert 2 * (made["grad"] * step[:, :-1]).sum() == pytest.approx(change, rel=1e-6)


@pytest.mark.parametrize("name", ["poly1", "generalised_cross_entropy"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_loss_of_ones_own(name, dtype):
    """Against its definition in 60 digits, with a confident and a badly wrong sample."""
    mpmath = import_or_skip("mpmath")
    made = run_page((ROOT / "docs/custom-losses.md").read_text("utf-8"), "recipes")
    definition = {
        "poly1": lambda p: -mpmath.log(p) + 2 * (1 - p),
        "generalised_cross_entropy": lambda p: (1 - p**0.7) / 0.7,
    }[name]

    def loss_of(*row):
        return definition(mpmath.exp(row[0]) / sum(map(mpmath.exp, row)))

    for row in [30, 0, -1], [-40, 0, 1], [0.5, 1, -2]:
        logits, labels = dtype([row, [np.nan] * 3, row]), np.array([0, -100, 0])
        loss, grad = made["mean_and_grad"](made[name], logits, labels)
        with mpmath.workdps(60):
            slopes = [
                mpmath.diff(loss_of, row, orders) / 2 for orders in np.eye(3, dtype=int).tolist()
            ]
            right = np.float64([loss_of(*row), *slopes])
        np.testing.assert_allclose([loss, *grad[0]], right, 1e-5 if dtype is np.float32 else 2e-13)
        assert not grad[1].any()


def test_there_are_examples():
    assert [name for name in [*PUBLIC_NAMES, *LINEAR_NAMES] if ">>>" not in DOCSTRINGS[name]] == []
    assert ROOT / "README.md" in PAGES


def test_a_wrong_example_is_caught():
    with pytest.raises(AssertionError, match=r"Expected:\s+3\s+Got:\s+2"):
        run_page("```python\nx = 1\n```\n\n```pycon\n>>> x + 1\n3\n```\n", "page")
