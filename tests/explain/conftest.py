import shutil
from itertools import count

import pytest
from chromium import Chromium


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("needs chromium on PATH")
    chromium = Chromium(program, tmp_path_factory.mktemp("profile"))
    yield chromium
    chromium.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, which must raise no error and load nothing."""
    numbers = count()

    def show(page, fragment="", size=(1280, 800)):
        file = tmp_path / f"{next(numbers)}.html"
        file.write_text(page, encoding="utf-8")
        browser.resize(*size)
        browser.open(file.as_uri() + fragment)
        return browser

    yield show
    assert browser.seen("Runtime.exceptionThrown") == browser.seen("Log.entryAdded") == []
    assert len(browser.seen("Network.requestWillBeSent")) == 1
