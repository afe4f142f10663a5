import pytest

from tests.docs.pages import PAGES, ROOT, name_of

FIGURES = sorted(
    path for path in (ROOT / "docs").rglob("*") if path.suffix in (".svg", ".png", ".jpg", ".gif")
)


def is_named_in(files, figure):
    return any(f"figures/{figure.name}" in path.read_text(encoding="utf-8") for path in files)


@pytest.mark.parametrize("figure", FIGURES, ids=name_of)
def test_a_script_draws_it(figure):
    scripts = [path.read_text("utf-8") for path in (ROOT / "docs/figures/draw").glob("*.py")]
    assert figure.parent == ROOT / "docs/figures"
    assert any(f'{before}{figure.name}"' in script for script in scripts for before in '"/')


@pytest.mark.parametrize("figure", FIGURES, ids=name_of)
def test_a_page_shows_it(figure):
    assert is_named_in(PAGES, figure)
