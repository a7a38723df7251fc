def pytest_configure(config):
    config.addinivalue_line("markers", "browser: opens a page in Chromium")
