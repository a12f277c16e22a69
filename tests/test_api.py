from pathlib import Path

import public_api


def test_the_public_names_and_signatures_are_pinned():
    """public_api.txt may gain lines and optional keywords. Nothing may be taken away."""
    pinned = Path(__file__).with_name("public_api.txt").read_text(encoding="utf-8").splitlines()
    assert public_api.signatures() == pinned


def test_the_reference_is_current():
    assert public_api.PAGE.read_text(encoding="utf-8") == public_api.page(), "Run python tests/public_api.py"


def test_every_argument_is_explained():
    assert public_api.unexplained() == []
